"""Excel workbooks to use as a run's input."""

import io

import openpyxl


def as_workbook(edit=lambda book: None, **sheets):
    """Return the bytes of a workbook with these rows by sheet, after `edit` has changed it."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    edit(book)
    book.save(file := io.BytesIO())
    return file.getvalue()
