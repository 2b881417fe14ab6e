//! Names that tell overlaid results apart.

use std::collections::HashSet;

use crate::report::Report;

type Distinction = fn(&Report) -> Option<String>;

/// Results with the same title get the first of these details that tells them all apart.
const DISTINCTIONS: [Distinction; 4] = [
    |report| report.subject.hardware.clone(),
    |report| {
        Some(report.file.as_ref().map_or(Some("this run".as_ref()), |file| file.file_name())?.display().to_string())
    },
    |report| report.file.as_ref().map(|file| file.display().to_string()),
    |report| Some(report.date.clone()),
];

pub fn of(reports: &[&Report]) -> Vec<String> {
    let titles: Vec<String> = reports.iter().map(|report| report.title()).collect();
    let name = |(report, title): (&&Report, &String)| {
        let namesakes: Vec<&Report> =
            reports.iter().zip(&titles).filter(|(_, other)| *other == title).map(|(other, _)| *other).collect();
        let differs = |of: &&Distinction| {
            namesakes.iter().filter_map(|other| of(other)).collect::<HashSet<_>>().len() == namesakes.len()
        };
        match DISTINCTIONS.iter().find(differs).and_then(|of| of(report)) {
            Some(own) if namesakes.len() > 1 => format!("{title} ({own})"),
            _ => title.clone(),
        }
    };
    numbered_if_alike(reports.iter().zip(&titles).map(name).collect())
}

pub fn numbered_if_alike(names: Vec<String>) -> Vec<String> {
    if names.iter().collect::<HashSet<_>>().len() == names.len() {
        return names;
    }
    (1..).zip(names).map(|(number, name)| format!("{number}. {name}")).collect()
}
