use super::{DateOrder, Trace, TraceOptions, encoding};

pub const OPTIONS: TraceOptions = TraceOptions { unit: None, date_order: None, output_len: Some(7) };
/// Each request's start in milliseconds, its input and its output.
const CLEAN: [(u128, usize, usize); 3] = [(0, 1024, 8), (1500, 30, 2000), (61_250, 5, 1)];

fn requests(text: &str, options: TraceOptions) -> Vec<(u128, usize, usize)> {
    let trace = Trace::parse("trace", text, options).unwrap_or_else(|error| panic!("{text}: {error:#}"));
    let request = |(number, start): (usize, std::time::Duration)| {
        let request = &trace.conversation(number)[0];
        ((start.as_micros() + 500) / 1000, request.prompt.tokens(), request.output_len)
    };
    trace.starts(1.0).enumerate().map(request).collect()
}

fn with_times([a, b, c]: [&str; 3]) -> String {
    format!("TIMESTAMP;ContextTokens;GeneratedTokens\n{a};1024;8\n{b};30;2000\n{c};5;1\n")
}

fn refusal(text: &str) -> String {
    format!("{:#}", Trace::parse("trace", text, OPTIONS).err().expect(text))
}

#[test]
fn tables_as_people_save_them_are_the_clean_one() {
    let tables = [
        "time,input_len,output_len\n0,1024,8\n1.5,30,2000\n61.25,5,1",
        "sep=;\nMy export, March;;\n;;\n\nTime (s);Input Tokens;Output Tokens\n0,000;1.024;8\n61,250;5;1\n;;\n1,500;30;2.000\n",
        "Prompt\nARRIVAL_MS\tISL\tOSL\t\n10\t1 024\t8\n1,510\t30\t2'000\n61,260\t5\t1\n",
        "\"t\",\"prompt_tokens\",\"max_tokens\",\"completion_tokens\"\n0,\"1,024\",9,8\n\"1.5\",30,9,\"2,000\"\n61.25,5,9,1",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,1024.0,8,1\n6.5,b,30.0,2000,1\n66.25,c,5.0,0,1",
        "time;in;out\n0,000;1.024,000;8,000\n1,500;30,000;2.000,000\n61,250;5,000;1,000",
        "Date;Time;Input;Output\n31.03.24;23:59:59;1024;8\n01.04.24;00:00:00,5;30;2000\n01.04.24;00:01:00,25;5;1",
    ];
    tables.iter().for_each(|table| assert_eq!(requests(table, OPTIONS), CLEAN, "{table}"));
}

#[test]
fn a_table_reads_the_same_in_every_encoding() {
    let tables = [
        "time;input;output\n0;1\u{a0}024;8\n1,5;30;2\u{a0}000\n61,25;5;1",
        "time (µs),input,output\n0,1024,8\n1500000,30,2000\n61250000,5,1",
        "Übersicht für März\ntime;input;output\n1. März 2024 10:00;1024;8\n1. März 2024 10:00:01,5;30;2000\n\
         1. März 2024 10:01:01,25;5;1",
        "time;input;output\n1 déc. 2024 10:00;1\u{a0}024;8\n1 déc. 2024 10:00:01,5;30;2000\n1 déc. 2024 10:01:01,25;5;1",
        "time;input;output\n1 août 2024 10:00;1024;8\n1 août 2024 10:00:01,5;30;2000\n1 août 2024 10:01:01,25;5;1",
        "time;input;output\n11:59:59 a.\u{a0}m.;1024;8\n12:00:00,5 p.\u{a0}m.;30;2000\n12:01:00,25 p.\u{a0}m.;5;1",
        "time;input;output\n12:59:59 p.\u{a0}m.;1024;8\n1:00:00,5 p.\u{a0}m.;30;2000\n1:01:00,25 p.\u{a0}m.;5;1",
        "time;input;output\n0;1’024;8\n1.5;30;2’000\n61.25;5;1",
    ];
    for table in tables {
        let utf16 = format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [table.as_bytes().to_vec(), utf16, encoding_rs::WINDOWS_1252.encode(table).0.into_owned()] {
            assert_eq!(requests(&encoding::decode(&bytes), OPTIONS), CLEAN, "{table}");
        }
    }
}

#[test]
fn prompts_in_a_legacy_encoding_keep_their_text() {
    let russian = (encoding_rs::WINDOWS_1251, "prompt\nПривет как твои дела сегодня\nРасскажи мне о реках России");
    let chinese = (encoding_rs::GBK, "prompt,max_tokens\n今天天气很好我们去公园,5\n请告诉我中国的河流,7");
    for (legacy, table) in [russian, chinese] {
        assert_eq!(encoding::decode(&legacy.encode(table).0), table);
    }
}

#[test]
fn a_large_file_is_decoded_past_the_detectors_sample() {
    let text = format!("{}{}", "a".repeat(300_000), "日本語".repeat(50_000));
    assert!(encoding::decode(text.as_bytes()) == text);
}

#[test]
fn every_spelling_of_the_times_gives_the_same_starts() {
    let spellings = [
        ["2023-11-16 18:15:46.6805900", "2023-11-16 18:15:48.1805900", "2023-11-16 18:16:47.9305900"],
        ["2023-11-16T23:59:59Z", "2023-11-17T01:00:00.5+01:00", "2023-11-16T18:31:00.25-0530"],
        ["11/16/2023 11:59:59 AM", "11/16/2023 12:00:00.5 PM", "11/16/2023 12:01:00.25 p.m."],
        ["16/11/23 23:59:59", "17/11/23 0:00:00.5", "17/11/23 0:01:00.25"],
        ["03/04/2024 10:00", "03/04/2024 10:00:01.5", "03/04/2024 10:01:01.25"],
        ["03.04.2024 23:59:59", "04.04.2024 00:00:00,5", "04.04.2024 00:01:00,25"],
        ["Nov 16, 2023 6:00:00 PM", "16-Nov-23 18:00:01.5", "Thu, 16 November 2023 18:01:01.25 GMT"],
        ["16/Nov/2023:18:00:00 +0000", "2023/11/16 18:00:01.5", "16. Nov. 2023 18:01:01,25"],
        ["23:59:59", "00:00:00.5", "00:01:00.25"],
        ["59:00.0", "59:01.5", "00:01.25"],
        ["1700000000", "1700000001,5", "1700000061,25"],
        ["1.700.000.000.000", "1.700.000.001.500", "1.700.000.061.250"],
        ["1700000000000000000", "1700000001500000000", "1700000061250000000"],
        ["45246,5", "45246,5000173611", "45246,5007089120"],
    ];
    spellings.into_iter().for_each(|times| assert_eq!(requests(&with_times(times), OPTIONS), CLEAN, "{times:?}"));
}

#[test]
fn an_order_of_day_and_month_that_matters_must_be_given() {
    let table = with_times(["03/04/2024 23:59:59", "04/04/2024 00:00:00.5", "04/04/2024 00:01:00.25"]);
    assert!(refusal(&table).contains("order of day and month in `03/04/2024 23:59:59` is ambiguous"));
    assert_eq!(requests(&table, TraceOptions { date_order: Some(DateOrder::Dmy), ..OPTIONS }), CLEAN);
}

#[test]
fn json_lines_are_read_by_their_keys() {
    let log = r#"{"arrived_unix_ms":1700000061250.5,"prompt_tokens":5,"cached_tokens":0,"output_tokens":0,"total_ms":3}
        {"arrived_unix_ms":17000
        {"arrived_unix_ms":1700000000000.5,"prompt_tokens":1024,"cached_tokens":512,"output_tokens":8,"new":{}}
        {"arrived_unix_ms":1700000001500.5,"prompt_tokens":30,"output_tokens":2000}"#;
    assert_eq!(requests(log, OPTIONS), CLEAN);
    let mooncake = r#"{"timestamp":0,"input_length":1024,"output_length":8,"hash_ids":[0,1]}
        {"timestamp":1500,"input_length":30,"output_length":2000,"hash_ids":[0]}
        {"timestamp":61250,"input_length":5,"output_length":1}"#;
    assert_eq!(requests(mooncake, OPTIONS), CLEAN);

    let prompts = "{\"prompt\":\"Hi\",\"response\":\"Yes\"}\n\n{\"body\":{\"messages\":[],\"max_tokens\":3}}";
    let trace = Trace::parse("trace", prompts, OPTIONS).unwrap();
    assert!(!trace.has_times() && trace.has_messages());
    assert_eq!([0, 1].map(|number| trace.conversation(number)[0].output_len), [7, 3]);
}

#[test]
fn a_refusal_names_its_cause() {
    let cases = [
        ("\n", "it is empty"),
        ("time,input,output\n", "no requests"),
        ("0,1,2\n", "no header names a column of input lengths"),
        ("Title\ntime,input,output\n0,1,2\n\n1,-4,2", "line 5: input is `-4`"),
        ("time,input,output\n0,1.5,2", "line 2: input is `1.5`"),
        ("time,input,output\n0,5,10,2", "line 2 has 4 cells"),
        ("time,input,output\n0,1,2\nsoon,1,2", "line 3: the time `soon`"),
        ("time,input,output\n2023-02-30 10:00,1,2", "line 2: `2023-02-30 10:00` is no date"),
        ("time,input,output\n1.7E+12,1,2", "has rounded its times"),
        ("time,input,output\n0,1,2\n1e300,1,2", "years"),
        ("PK\u{3}\u{4}\0", "save a workbook as CSV"),
        ("{\"prompt\":\"a\"}\n{\"prompt\"", "line 2 is not JSON"),
        ("{\"prompt\":\"a\",\"time\":1}\n{\"prompt\":\"b\"}", "line 2 has no time"),
        ("[]", "it has no requests"),
        ("[{\"prompt\":\"a\"},\n\n{\"id\":1}]", "item 2: it has no `prompt`"),
        ("{\"conversations\":[]}", "it has no requests; left out line 1: it has no user turn"),
        ("time,input,output,note\n0,1,2,\"5 wide\n1,1,2,x\n", "line 2 opens a quote"),
        ("time,input,output,note\n0,1,2,\"a\n1,1,2,b\n2,1,2,c\"\n", "line 2 opens a quote"),
        ("time,input,output\n0,1,2\n# see,\"this\n1,1,2", "line 3 opens a quote"),
        ("{\"input_length\":1e12}", "line 1: input_length is"),
    ];
    cases.iter().for_each(|(text, cause)| assert!(refusal(text).contains(cause), "{}", refusal(text)));
}

#[test]
fn a_spreadsheets_error_value_is_no_comment() {
    for value in ["#DIV/0!", "#N/A", "#NAME?", "#REF!", "#WERT!", "#NV", "#¡VALOR!", "#Н/Д", "########"] {
        let tables = [
            format!("timestamp,input_tokens,output_tokens\n0.0,12,2\n{value},14,2\n0.2,16,2"),
            format!("input_tokens;output_tokens\n12;2\n{value};{value}"),
            format!("input_tokens\n12\n{value}"),
        ];
        for table in tables {
            let said = Trace::parse("trace", &table, OPTIONS)
                .map_or_else(|error| error.to_string(), |trace| trace.left_out.concat());
            assert!(said.contains("line 3"), "{table}: {said}");
        }
    }
    assert!(refusal("timestamp,input_tokens\n0,12\n#DIV/0!,14").contains("line 3: the time `#DIV/0!`"));
}

#[test]
fn comments_are_skipped_and_named_where_they_could_be_rows() {
    let read = |table| Trace::parse("trace", table, OPTIONS).map(|trace| (trace.requests(), trace.left_out)).unwrap();
    let commented = "# export\ntime,input,output\n0,1,2\n# warm, at last\n#TODO\n#####\n\"# a, b\",,\n1,1,2";
    assert_eq!(read(commented), (2, vec![]));
    let note = "left out line 3, line 4: it starts with #, so it is taken for a comment";
    assert_eq!(read("time,input,output\n0,1,2\n#1,1,2\n# 2,1,2"), (1, vec![note.into()]));
    assert_eq!(read("id,input,output\n#1,1,2\n#2,1,2\n#N/A,1,2"), (3, vec![]));
    assert_eq!(read("prompt,max_tokens\n# Title,4\n\"#include <a>\n1,2\",4\nHello,4"), (3, vec![]));
    assert_eq!(
        read("0,1,2\ntime,input,output\n1,1,2"),
        (1, vec!["left out line 1: it stands above the header".into()])
    );
    assert_eq!(read("// mine\n{\"prompt\":\"a\"}\n# more\n{\"prompt\":\"b\"}"), (2, vec![]));
    assert_eq!(read("```json\n[\n {\"prompt\":\"a\"}\n]\n```\n"), (1, vec![]));
    let log = "{\"arrived_unix_ms\":1,\"prompt_tokens\":5}\n{\"arrived_un";
    assert_eq!(read(log), (1, vec!["left out line 2: it is a broken line of the request log".into()]));
}
