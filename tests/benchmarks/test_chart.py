from benchmarks import chart


def test_the_chart_shows_the_current_table():
    drawn = chart.chart()
    assert "Llama-3.2-1B decode, batch 1" in drawn
    assert drawn == (chart.DOCS / "models.svg").read_text(encoding="utf-8"), "Run `python -m benchmarks.chart`."
