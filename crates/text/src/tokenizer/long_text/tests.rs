use std::cell::Cell;

use serde_json::{Value, json};

use super::*;

/// Some merges span the end of a word.
const MERGES: [(&str, &str); 9] =
    [("▁", "▁"), ("a", "a"), ("aa", "aa"), ("▁", "a"), ("b", "'"), ("a", "▁"), ("1", "1"), ("11", "1"), ("b'", "a")];

/// As SentencePiece models have it, with `changes` to that.
fn definition(changes: Value) -> String {
    let letters = ["<unk>", "<s>", "</s>", "▁", "a", "b", "'", "1", "\n", "é", "e", "\u{301}"].map(String::from);
    let names = letters.into_iter().chain(MERGES.map(|(left, right)| format!("{left}{right}")));
    let vocab: serde_json::Map<String, Value> = names.zip(0..).map(|(name, id)| (name, json!(id))).collect();
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let mut definition = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES, "unk_token": "<unk>", "fuse_unk": true},
        "added_tokens": [special(1, "<s>"), special(2, "</s>")],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
    });
    definition.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    definition.to_string()
}

fn tokenizer() -> Tokenizer {
    Tokenizer::parse(&definition(json!({}))).unwrap()
}

#[test]
fn parts_give_the_tokens_of_the_whole() {
    let split = json!({"type": "Split", "pattern": {"Regex": r"▁?\p{L}+|\p{N}{1,3}|▁+(?!\p{L})"}, "behavior": "Isolated", "invert": false});
    let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let kinds = [
        json!({}),
        json!({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, spaces]}, "pre_tokenizer": split}),
        json!({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}, "pre_tokenizer": null}),
    ];
    let pieces = ["a", "a", " ", " ", "b", "'", "1", "\n", "e\u{301}", "<s>", "世", &"a".repeat(301), &"1".repeat(301)];
    for (seed, kind) in kinds.into_iter().enumerate() {
        let definition = definition(kind);
        let whole: tokenizers::Tokenizer = serde_json::from_str(&definition).unwrap();
        let random = std::iter::successors(Some(seed), |state| Some((state * 1_103_515_245 + 12_345) % (1 << 31)));
        let text: String = random.take(12_000).map(|state| pieces[(state >> 8) % pieces.len()]).collect();
        assert!(text.len() > 12 * PART_BYTES);
        for add_special_tokens in [false, true] {
            let tokens = Tokenizer::parse(&definition).unwrap().encode(&text, add_special_tokens, usize::MAX).unwrap();
            let expected = whole.encode_fast(&*text, add_special_tokens).unwrap();
            assert!(tokens.iter().map(|token| &token.0).eq(expected.get_ids()));
        }
    }
}

#[test]
fn a_text_that_does_not_fit_has_an_exact_count_or_a_true_lower_bound() {
    let tokenizer = tokenizer();
    for (piece, times, is_exact) in
        [("b ", 30_000, true), ("b ", 50_000, false), ("é ", 50_000, false), ("a", 99_000, false)]
    {
        let text = piece.repeat(times);
        let count = tokenizer.encode(&text, false, usize::MAX).unwrap().len();
        let Err(TextError::TooLong { tokens, exact }) = tokenizer.encode(&text, false, 1000) else { panic!("it fits") };
        assert!(exact == is_exact && if exact { tokens == count } else { (1001..=count).contains(&tokens) });
        assert_eq!(tokenizer.encode(&text, false, count).unwrap().len(), count);
    }
    // Unknown characters are fused into one token, so their number says nothing.
    assert_eq!(tokenizer.encode(&"s".repeat(99_000), false, 10).unwrap().len(), 2);
}

#[test]
fn the_library_gets_little_at_a_time_and_nothing_of_a_text_that_cannot_fit() {
    let tokenizer = tokenizer();
    let most_at_once = |text: &str, limit| {
        let most = Cell::new(0);
        let result = encode(text, limit, &tokenizer, |part| {
            most.set(most.get().max(part.len()));
            Ok(Vec::new())
        });
        (result.err(), most.get())
    };
    assert!(most_at_once(&"ab ".repeat(1 << 20), usize::MAX).1 < 2 * PART_BYTES);
    assert_eq!(
        most_at_once(&"a".repeat(8 << 20), 8192),
        (Some(TextError::TooLong { tokens: 2 << 20, exact: false }), 0)
    );
    assert_eq!(most_at_once(&" ".repeat(MAX_UNBROKEN_BYTES), usize::MAX), (None, MAX_UNBROKEN_BYTES));
    assert_eq!(most_at_once(&" ".repeat(MAX_UNBROKEN_BYTES + 1), usize::MAX), (Some(TextError::Unbroken), 0));
}

#[test]
fn tokenising_stops_within_a_part_of_a_cancellation() {
    let cancellation = Cancellation::default();
    let bytes = Cell::new(0);
    let cancel = |part: &str| {
        cancellation.cancel();
        bytes.set(bytes.get() + part.len());
        Ok(Vec::new())
    };
    let tokenizer = tokenizer();
    let result = cancellation.clone().watch(|| encode(&"ab ".repeat(1 << 20), usize::MAX, &tokenizer, cancel));
    assert!(result.is_err() && bytes.get() < 2 * PART_BYTES);
    assert!(tokenizer.encode("ab", false, 10).is_ok());
}
