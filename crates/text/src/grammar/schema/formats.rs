//! The values of `format` that are enforced. Any other is a note.

pub struct Format {
    pub pattern: String,
    /// llguidance's own, of which the pattern is only the common part.
    pub built_in: Option<&'static str>,
}

/// llguidance's has the year 0, and a 29 February in every year.
const DATE: &str = concat!(
    r"(?:\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)-",
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29",
);
/// llguidance's has a leap second in every minute.
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:[Zz]|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const HEX: &str = "[0-9a-fA-F]";
const HOST: &str = r"(?:[a-z0-9]+\.)+[a-z]+";

pub fn find(name: &str) -> Option<Format> {
    let uuid =
        |version: &str, variant| format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}");
    let whole = |pattern| Some(Format { pattern, built_in: None });
    let part = |name, pattern| Some(Format { pattern, built_in: Some(name) });
    match name {
        "date" => whole(DATE.into()),
        "time" => whole(TIME.into()),
        "date-time" => whole(format!("(?:{DATE})[Tt]{TIME}")),
        "ipv4" => whole(format!(r"(?:{OCTET}\.){{3}}{OCTET}")),
        "uuid" => whole(uuid(HEX, HEX)),
        // These are pydantic's.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => whole(uuid(&name[4..], "[89abAB]")),
        "duration" => part("duration", r"P\d+[YMWD]|PT\d+[HMS]".into()),
        "email" => part("email", format!(r"[\w+-]+(?:\.[\w+-]+)*@{HOST}")),
        "hostname" => part("hostname", HOST.into()),
        "ipv6" => part("ipv6", format!("(?:{HEX}{{1,4}}:){{7}}{HEX}{{1,4}}")),
        "uri" => part("uri", format!(r"[a-z]+://{HOST}(?:/[\w.~-]*)*")),
        _ => None,
    }
}
