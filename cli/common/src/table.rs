//! The one look of every table.

use comfy_table::{CellAlignment, Table, presets};

/// Lays rows out under a header, without rules. Columns named in `numeric` align to the right.
pub fn render<const N: usize>(
    header: [&str; N],
    numeric: &[&str],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (column, title) in table.column_iter_mut().zip(header) {
        column.set_padding((0, 2));
        if numeric.contains(&title) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
