"""`make screenshot [ARGS=MODEL]` retakes the README's picture. It shows speeds, so take it on an idle machine."""

import sys

from tests.support.browser import chromium
from tests.support.servers import serving

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

if __name__ == "__main__":
    with serving(*sys.argv[1:] or [MODEL]) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1180, "height": 600}, device_scale_factor=1.5)
        page.goto(server.url)
        page.get_by_role("button", name="Code edit").click()
        page.wait_for_timeout(10_000)  # Chromium's start-up would take cores from the first answer.
        page.get_by_role("button", name="Compare").click()
        page.locator(".verdict:not(:empty), #error:not(:empty)").wait_for(timeout=600_000)
        if error := page.locator("#error").text_content():
            sys.exit(error)
        page.screenshot(path="docs/playground.png", full_page=True)
        print(page.locator(".verdict").text_content())
