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
LOOP = """async ([bytes, steps]) => {
  const { Model } = await import("./model.js");
  await (await import("@litertjs/core")).getGlobalLiteRtPromise();
  const model = await Model.load(new Uint8Array(bytes).buffer), answers = [];
  const { width } = model.inputs.find(({ name }) => name === "state");
  let state = steps[0].target.map(() => Array(width).fill(0)), outputs;
  for (const inputs of steps) {
    ({ next_state: state, ...outputs } = await model.predict({ ...inputs, state }));
    answers.push(outputs);
  }
  return JSON.stringify([answers, state], (_, x) => (Number.isNaN(x) ? "nan" : x));
}"""
SHOWN = """() => {
  const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
  const box = (element) => element.getBoundingClientRect();
  const chart = box(document.getElementById("chart"));
  const focused = document.activeElement, answer = document.getElementById("answer");
  return {
    message: document.getElementById("message").textContent,
    isError: document.getElementById("message").matches(".error[role=alert]"),
    classes: all("#classes li", (item) => [...item.children].map((x) => x.textContent).slice(0, 2)),
    modes: all("#fields label", (label) => label.control.inputMode),
    caption: document.getElementById("caption").textContent,
    brokenWords: all("label, dt, #classes span", (element) => [...element.childNodes]).flat()
      .filter((node) => node.nodeType === Node.TEXT_NODE && !/[ -]/.test(node.data))
      .filter((node) => {
        const range = new Range();
        range.selectNode(node);
        return new Set([...range.getClientRects()].map(({ top }) => top)).size > 1;
      }).map(({ data }) => data),
    memory: document.getElementById("memory").textContent,
    stored: { ...localStorage },
    warning: document.getElementById("warning").textContent,
    visible: document.querySelector("main").checkVisibility(),
    labels: all("#fields label", (label) => label.textContent),
    values: all("#fields label", (label) => label.control.value),
    remarks: all("small:not(:empty)", (small) => small.textContent),
    axis: document.querySelector("#chart .label")?.textContent,
    legend: all("#legend li", (item) => item.textContent),
    figures: Object.fromEntries(all("dt", (dt) => [dt.textContent, dt.nextSibling.textContent])),
    shapes: all("polygon, polyline", (shape) => [...shape.points].map(({ x, y }) => [x, y])),
    cut: all("#chart text", box).some((x) => x.left < chart.left || x.right > chart.right),
    overflows: document.documentElement.scrollWidth > innerWidth,
    scrolled: scrollY,
    answerInView: box(answer).top >= 0 && box(answer).bottom <= innerHeight,
    focusInView: document.elementFromPoint(box(focused).x + 5, box(focused).y + 5) === focused,
  };
}"""


def look(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    page.wait_for_function("document.body.ariaBusy === 'false'")
    return page.evaluate(SHOWN)


def choose(page, *paths):
    page.set_input_files("#files", paths)
    return look(page)


def slide(page, label, value):
    move = "(range, value) => { range.value = value; range.dispatchEvent(new Event('input')); }"
    page.get_by_label(f"{label} slider", exact=True).evaluate(move, value)
    return look(page)


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    return look(page)


def fill_row(page, row):
    """Types each number or date, and picks each level."""
    for label, text in row.items():
        field = page.get_by_label(label, exact=True)
        is_choice = field.evaluate("(field) => field.tagName === 'SELECT'")
        field.select_option(label=text) if is_choice else field.fill(text)
    return look(page)


def click(page, name, times=1):
    for _ in range(times):
        page.get_by_role("button", name=name, exact=True).click()
    return look(page)


def reload(page, stored=None):
    page.evaluate("(items) => Object.assign(localStorage, items)", stored)
    page.reload()
    return look(page)


def go_offline(page):
    page.context.set_offline(True)


def type_row(page, *texts):
    """With the keyboard alone, from the first field on."""
    page.focus("#files")
    for text in texts:
        page.keyboard.press("Tab")
        while page.evaluate("!document.activeElement.id.startsWith('field-')"):
            page.keyboard.press("Tab")
        page.keyboard.press("Delete")
        page.keyboard.type(text)
    return look(page)


def press(page, key):
    page.keyboard.press(key)
    return look(page)


def swipe(page, label):
    """A finger that lands on a slider, and scrolls."""
    slider = page.get_by_label(f"{label} slider", exact=True)
    slider.evaluate("(slider) => slider.scrollIntoView({ block: 'end' })")
    before, box, touch = look(page), slider.bounding_box(), page.context.new_cdp_session(page)
    x, y = box["x"] + 0.9 * box["width"], box["y"] + box["height"] / 2
    for step, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
        points = [{"x": x - step, "y": y - 12 * step}] * (kind != "touchEnd")
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_timeout(20)
    return [before, look(page)]


def select(page, option):
    page.select_option("#column", option)
    return look(page)


def resize(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    return look(page)


def screenshot(page, path):
    page.screenshot(path=path)


def predict(page, path, requests):
    return page.evaluate(PREDICT, [list(Path(path).read_bytes()), requests])


def closed_loop(page, path, steps):
    return json.loads(page.evaluate(LOOP, [list(Path(path).read_bytes()), steps]))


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
        page = playwright.chromium.launch(executable_path=sys.argv[1]).new_page(has_touch=True)
        page.on("dialog", lambda question: question.accept())
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(origin)
        look(page)
        results = [globals()[name](page, *arguments) for name, *arguments in json.load(sys.stdin)]
    assert not faults, faults
    print(json.dumps(results))
