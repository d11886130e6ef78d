//! The headline figures as an SVG: a row for each job, and a pair of bars for each figure.

use super::program::Program;
use super::report::{Cell, Report};

const FIGURES: [&str; 7] = [
    "Calls, up and down",
    "Peak memory",
    "Processor time",
    "All pods Ready",
    "Average bill",
    "Evictions",
    "Machines created",
];
/// Of these, a row shows the first that it has.
const PANELS: usize = 4;
const MARGIN: usize = 16;
const HEADER: usize = 62;
const PANEL_WIDTH: usize = 190;
const ROW_HEIGHT: usize = 96;
const LONGEST_BAR: f64 = 110.0;
const GREY: &str = "#9198a1";

fn colour(program: Program) -> &'static str {
    match program {
        Program::Windlass => "#58a6ff",
        Program::Karpenter => "#e3b341",
    }
}

fn text(x: usize, y: usize, fill: &str, words: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\" fill=\"{fill}\">{words}</text>\n")
}

/// Bars begin at zero, and each panel has its own scale.
fn panel(x: usize, y: usize, name: &str, cells: &[(Program, &Cell)]) -> String {
    let values = cells.iter().filter_map(|(_, cell)| cell.value);
    let most = values.fold(f64::MIN_POSITIVE, f64::max);
    let mut svg = text(x, y, GREY, name);
    for (index, (program, cell)) in cells.iter().enumerate() {
        let (top, fill) = (y + 8 + 18 * index, colour(*program));
        let width = (cell.value.unwrap_or(0.0) / most * LONGEST_BAR).ceil() as usize;
        svg += &format!(
            "<rect x=\"{x}\" y=\"{top}\" width=\"{width}\" height=\"14\" fill=\"{fill}\"/>\n"
        );
        let words = cell.value.map_or("unfinished", |_| &cell.text);
        svg += &text(x + width + 6, top + 12, fill, words);
    }
    svg
}

pub fn draw(report: &Report) -> String {
    let mut rows = report.comparisons();
    rows.retain(|row| row.headline);
    let (width, height) = (
        2 * MARGIN + PANELS * PANEL_WIDTH,
        HEADER + rows.len() * ROW_HEIGHT - MARGIN,
    );
    let title = "windlass beside Karpenter on a simulated Azure. Shorter is better";
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"DejaVu Sans, Helvetica, Arial, sans-serif\" \
         font-size=\"13\">\n<title>{title}</title>\n\
         <rect width=\"{width}\" height=\"{height}\" rx=\"8\" fill=\"#161b22\"/>\n"
    );
    svg += &text(MARGIN, 26, GREY, title);
    for (x, program) in [(170, Program::Windlass), (90, Program::Karpenter)] {
        svg += &text(width - x, 26, colour(program), &program.to_string());
    }
    for (index, row) in rows.iter().enumerate() {
        let y = HEADER + index * ROW_HEIGHT;
        svg += &text(MARGIN, y, "#e6edf3", &row.title);
        let figures = FIGURES.iter().filter_map(|name| {
            let cells = row.columns.iter().map(|(program, cells)| {
                Some((*program, &cells.iter().find(|it| it.0 == *name)?.1))
            });
            Some((name, cells.collect::<Option<Vec<_>>>()?))
        });
        for (place, (name, cells)) in figures.take(PANELS).enumerate() {
            svg += &panel(MARGIN + place * PANEL_WIDTH, y + 20, name, &cells);
        }
    }
    svg + "</svg>\n"
}
