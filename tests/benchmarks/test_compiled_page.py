"""The figures of docs/compile.md."""

from benchmarks import compiled, compiled_page, publish


def candidate(step_bytes, time):
    errors = {"estimate_error": 0.0, "gradient_error": 1e-6, "has_same_random_state": True}
    return {"step_bytes": step_bytes, "time": time, **errors}


def test_a_plan_that_fits_meets_the_fastest_peer_that_fits():
    candidates = {
        "plain": candidate(100, 0.0),
        compiled_page.UNBUDGETED: candidate(80, -0.1),
        "compiler": candidate(50, 0.3),
        "recipe": candidate(40, 0.2),
        "compiled": candidate(51, 0.1),
        "eager": candidate(50, 0.25),
    }
    point = {"compiler": "compiler", "compiled": "compiled", "eager": "eager", "recipes": ["recipe"]}
    results = {"toy": {"points": [point], "candidates": candidates, "repeats": 1, "torch": ""}}
    text = compiled_page.sections(results)["compiled"]
    assert "**0 of these 1**" in text and "+5.0 points" in text
    assert "**+20** points in sum, and the compiler's budgets +40" in text and "- 0 of them" in text


def test_the_page_has_the_saved_figures():
    page = (publish.ROOT / "docs" / "compile.md").read_text(encoding="utf-8")
    assert compiled_page.sections(compiled.last_results())["compiled"] in page
