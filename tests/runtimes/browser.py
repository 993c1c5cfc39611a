"""Drives `export/web` in headless Chromium: `browser.py CHROMIUM NODE_MODULES FOLDER < steps`.

FOLDER may hold model.tflite and inputs.json. The steps are JSON, each a function below and its
arguments. Prints the list of their results.
"""

import http.server
import json
import sys
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright

WEB = Path(__file__).parents[2] / "export/web"
PREDICT = """async ([bytes, requests]) => {
  const { Model } = await import("./model.js");
  await (await import("@litertjs/core")).getGlobalLiteRtPromise();
  const model = await Model.load(new Uint8Array(bytes).buffer), answers = [];
  for (const inputs of requests) answers.push(await model.predict(inputs));
  return answers;
}"""
SHOWN = """() => {
  const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
  return {
    message: document.getElementById("message").textContent,
    visible: document.querySelector("main").checkVisibility(),
    labels: all("#sliders span", (span) => span.textContent),
    axis: document.querySelector("#chart .label")?.textContent,
    figures: Object.fromEntries(all("dt", (dt) => [dt.textContent, dt.nextSibling.textContent])),
    shapes: all("polygon, polyline", (shape) => [...shape.points].map(({ x, y }) => [x, y])),
  };
}"""


def shown_after(page, action):
    """Every run of the model, and every failure, ends by setting the message."""
    page.evaluate("document.getElementById('message').textContent = 'Loading…'")
    action()
    return look(page)


def look(page):
    page.wait_for_function("document.getElementById('message').textContent !== 'Loading…'")
    return page.evaluate(SHOWN)


def choose(page, *paths):
    return shown_after(page, lambda: page.set_input_files("#files", paths))


def slide(page, label, value):
    move = "(range, value) => { range.value = value; range.dispatchEvent(new Event('input')); }"
    return shown_after(page, lambda: page.get_by_label(label, exact=True).evaluate(move, value))


def select(page, option):
    return shown_after(page, lambda: page.select_option("#column", option))


def predict(page, path, requests):
    return page.evaluate(PREDICT, [list(Path(path).read_bytes()), requests])


class Handler(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        """The page's files are the repository's, and the rest come from the test."""
        name = path.lstrip("/") or "index.html"
        if name.startswith("node_modules/"):
            return str(Path(sys.argv[2]).parent / name)
        return str((Path(sys.argv[3]) if name in ("model.tflite", "inputs.json") else WEB) / name)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    origin, faults = f"http://127.0.0.1:{server.server_port}/", []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=sys.argv[1]).new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(origin)
        look(page)
        results = [globals()[name](page, *arguments) for name, *arguments in json.load(sys.stdin)]
    assert not faults, faults
    print(json.dumps(results))
