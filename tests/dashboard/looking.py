"""Reads and clicks the page."""

from tests.support import eventually

# Read in one step, since the page replaces its elements as it refreshes.
_TEXTS = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.textContent)"
_CLICK = """
    const found = [...document.querySelectorAll(arguments[0])]
        .find(e => e.checkVisibility() && !e.disabled && e.ariaDisabled != "true" && !document.body.matches(".busy")
            && e.textContent.includes(arguments[1]));
    found?.click();
    return Boolean(found)
"""
_PAINTED = """
    const canvas = document.querySelector(`#${arguments[0]} canvas`);
    const wanted = getComputedStyle(document.documentElement).getPropertyValue(`--${arguments[1]}`);
    const [red, green, blue] = wanted.match(/\\w\\w/g).map(pair => parseInt(pair, 16));
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
    return data.some((_, at) => at % 4 == 0 && data[at] == red && data[at + 1] == green && data[at + 2] == blue)
"""


def texts(browser, selector):
    return browser.execute_script(_TEXTS, selector)


def see(browser, selector, text):
    eventually(lambda: any(text in each for each in texts(browser, selector)), what=f"{text!r} in {selector}")


def click(browser, selector, text=""):
    eventually(lambda: browser.execute_script(_CLICK, selector, text), what=f"a click on {text!r} in {selector}")


def painted(browser, chart, colour):
    return browser.execute_script(_PAINTED, chart, colour)


def wait_for(browser, selector, wanted):
    eventually(lambda: texts(browser, selector) == wanted, what=f"{wanted} in {selector}")
