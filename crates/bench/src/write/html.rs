//! One self-contained HTML page for several results, with no scripts or external files.

use std::io::Write;

use anyhow::Result;

use super::chart::escape;
use super::facts::{self, PREDICTION};
use super::{curves, names, table, timeline};
use crate::report::Report;
use crate::summary::Run;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Paceline report</title>"#;

pub fn write(reports: &[&Report], out: &mut dyn Write) -> Result<()> {
    writeln!(out, "{HEAD}\n<style>\n{}</style>", include_str!("report.css"))?;
    let titles = names::of(reports);
    writeln!(
        out,
        "<header><h1>Paceline report</h1><p>{}</p></header>\n<div class=\"charts\">",
        escape(&titles.join(" · "))
    )?;
    for chart in [curves::pareto(reports)].into_iter().chain(curves::latencies(reports)) {
        writeln!(out, "<figure>{}</figure>", chart.svg())?;
    }
    writeln!(out, "</div>")?;
    reports.iter().zip(&titles).try_for_each(|(report, title)| section(report, title, out))?;
    Ok(writeln!(out, "</html>")?)
}

fn section(report: &Report, title: &str, out: &mut dyn Write) -> Result<()> {
    let class = if report.is_broken() { " class=\"broken\"" } else { "" };
    writeln!(out, "<section{class}><h2>{}</h2><p>{}</p>", escape(title), escape(&facts::subtitle(report)))?;
    if report.prediction {
        writeln!(out, "<p class=\"prediction\">{}</p>", escape(PREDICTION))?;
    }
    for runs in table::by_shape(report) {
        writeln!(out, "<h3>{}</h3><div class=\"wide\">{}</div>", escape(&table::heading(report, runs)), figures(runs))?;
    }
    writeln!(out, "<dl>")?;
    for (topic, sentence) in facts::findings(report) {
        writeln!(out, "<dt class=\"{}\">{topic}</dt><dd>{}</dd>", topic.to_lowercase(), escape(&sentence))?;
    }
    let rows = timeline::MAX_ROWS;
    writeln!(
        out,
        "</dl><h3>Token timelines</h3><p>A row for each of the first {rows} requests, and a tick for each token.</p>"
    )?;
    for (number, run) in (1..).zip(&report.runs) {
        let open = if number == report.runs.len() { " open" } else { "" };
        let name = escape(&facts::name(report, run));
        writeln!(out, "<details{open}><summary>{name}</summary>{}</details>", timeline::svg(run))?;
    }
    let settings: Vec<String> = serde_json::to_string_pretty(&report.settings)?.lines().map(escape).collect();
    Ok(writeln!(
        out,
        "<h3>Method</h3><details><summary>Settings</summary><pre>{}</pre></details></section>",
        settings.join("\n")
    )?)
}

fn figures(runs: &[Run]) -> String {
    let columns = table::columns(runs);
    let row = |tag: &str, cell: &dyn Fn(&table::Column) -> &str| -> String {
        let class = |column: &table::Column| if column.group.is_empty() { "" } else { " class=\"first\"" };
        let cells: String =
            columns.iter().map(|column| format!("<{tag}{}>{}</{tag}>", class(column), escape(cell(column)))).collect();
        format!("<tr>{cells}</tr>\n")
    };
    let groups = columns.chunk_by(|_, next| next.group.is_empty());
    let groups: String =
        groups.map(|group| format!("<th colspan=\"{}\">{}</th>", group.len(), group[0].group)).collect();
    let body: String = (0..runs.len()).map(|index| row("td", &|column| &column.cells[index])).collect();
    format!(
        "<table><thead><tr class=\"groups\">{groups}</tr>{}</thead><tbody>{body}</tbody></table>",
        row("th", &|column| column.name)
    )
}
