"""The evaluation report, as a browser lays it out."""

import pytest

from roundel.evaluation import Case, Equals, evaluate

pytestmark = [pytest.mark.xdist_group("browser"), pytest.mark.asyncio(loop_scope="session")]

LEFT_OF = """(element, words) => words.map((word) => {
  const range = new Range();
  range.setStart(element.firstChild, element.textContent.indexOf(word));
  range.setEnd(element.firstChild, range.startOffset + word.length);
  return range.getBoundingClientRect().left;
})"""


async def test_each_line_of_an_answer_runs_in_its_own_direction_and_long_ids_show_whole(page):
    text = "ההזמנה \u2066ABC-1\u2069 נשלחה!\r\nOrder ABC-2 left."
    cases = [Case(text, "other", f"returns/{'international-' * 8}{end}") for end in ("one", "two")]
    report = await evaluate(lambda given: given, cases, Equals())
    await page.set_viewport_size({"width": 375, "height": 700})
    await page.set_content(report.to_html())
    await page.locator("summary").first.click()
    output = page.locator("dt:has-text('Output') + dd .text").first
    assert "\\" not in await output.inner_text()
    right_to_left = await output.evaluate(LEFT_OF, ["ההזמנה", "ABC-1", "נשלחה", "!"])
    assert right_to_left == sorted(right_to_left, reverse=True)
    left_to_right = await output.evaluate(LEFT_OF, ["Order", "ABC-2", "."])
    assert left_to_right == sorted(left_to_right)
    assert await page.locator("summary b").evaluate_all("(ids) => ids.every((id) => id.scrollWidth <= id.clientWidth)")
