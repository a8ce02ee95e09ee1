//! An answer for people, which the terminal and the page both show.

use std::fmt;

/// A verdict, and what it rests on.
#[derive(Debug)]
pub struct Answer {
    /// One sentence.
    pub verdict: String,
    /// In the order of reading.
    pub sections: Vec<Section>,
}

/// Sentences, and perhaps a table below them.
#[derive(Debug, Default)]
pub struct Section {
    /// One to a line.
    pub sentences: Vec<String>,
    /// The first row is the header. Every column but the last is a figure.
    pub table: Vec<Vec<String>>,
    /// Whether it is part of the short answer, which a page puts above its chart.
    pub leads: bool,
}

impl Section {
    pub(super) fn of(sentences: impl IntoIterator<Item = String>) -> Self {
        Self { sentences: sentences.into_iter().collect(), ..Self::default() }
    }

    pub(super) fn leading(sentences: Vec<String>) -> Self {
        Self { leads: true, ..Self::of(sentences) }
    }

    pub(super) fn table<const N: usize>(
        title: String,
        header: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Self {
        let table = [header.map(str::to_owned)].into_iter().chain(rows).map(Vec::from).collect();
        Self { sentences: vec![title], table, leads: false }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.verdict)?;
        for Section { sentences, table, .. } in &self.sections {
            writeln!(f)?;
            sentences.iter().try_for_each(|sentence| writeln!(f, "{sentence}"))?;
            let width =
                |column: usize| table.iter().map(|row| row[column].len()).max().unwrap_or(0);
            let widths =
                Vec::from_iter((1..table.first().map_or(0, Vec::len)).map(|n| width(n - 1)));
            for row in table {
                for (cell, width) in row.iter().zip(&widths) {
                    write!(f, "  {cell:>width$}")?;
                }
                writeln!(f, "  {}", row[widths.len()])?;
            }
        }
        Ok(())
    }
}
