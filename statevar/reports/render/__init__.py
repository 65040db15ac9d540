"""Showing records: as text, HTML, spreadsheets and treescope."""
