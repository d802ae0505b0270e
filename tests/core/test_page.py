"""report.html in real Chromium."""

from collections import OrderedDict

import pytest
import torch
from selenium.webdriver.support.select import Select
from torch import nn

from armpipe.report.page import page
from browser import chromium, set_scheme
from helpers import FP, MANY, U55, Function, compiled, normal

TAG = "<img src=x onerror=alert(1)></table><b>"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture(scope="module")
def build():
    torch.manual_seed(0)
    body = nn.Sequential(OrderedDict([(TAG, nn.Linear(16, 64)), ("head", nn.Linear(64, MANY, bias=False))]))
    model = Function(lambda body, last, x, index: last(body(x).relu().gather(1, index)), body, nn.Linear(3, 2))
    return compiled(model, normal(2, 16), torch.randint(8, (32, 2, 3)), target=U55, effort=0)


def show(driver, html, folder):
    (folder / "report.html").write_bytes(html)
    driver.get((folder / "report.html").as_uri())
    assert driver.get_log("browser") == []  # No script failed, and nothing tried to load.


def column(driver, index, table="layers"):
    script = "return [...document.querySelectorAll(arguments[0])].map(row => row.cells[arguments[1]].textContent)"
    return driver.execute_script(script, f"#{table} tbody tr:not([hidden])", index)


def cycles(driver):
    return [int(text.replace(",", "")) for text in column(driver, 3)]


def test_the_page_shows_the_build_and_names_stay_text(driver, build, tmp_path):
    build.save(tmp_path)
    show(driver, (tmp_path / "report.html").read_bytes(), tmp_path)
    assert f"layers.0.{TAG}" in column(driver, 0)
    assert not driver.find_elements("css selector", "img, b")
    levels = Select(driver.find_element("id", "level"))
    for index in range(len(levels.options)):
        levels.select_by_index(index)
        assert sum(cycles(driver)) == build.report["cycles"] + sum(x["cpu_cycles"] for x in build.report["layers"])
    assert column(driver, 1, "steps") == [U55, "CPU", U55]
    assert "run time" in column(driver, 3, "declined")[0] and "new-plugin" in column(driver, 4, "declined")[0]
    assert float(column(driver, 5, "ports")[0]) == pytest.approx(build.report["inputs"][0]["scale"])
    assert len(driver.find_elements("css selector", "#memory rect")) == len(build.report["schedule"]) > 2
    backgrounds = []
    for scheme in ("light", "dark"):
        set_scheme(driver, scheme)
        backgrounds.append(driver.execute_script("return getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(20, 24, 30)"]


def test_two_thousand_layers_can_be_grouped_sorted_and_searched(driver, build, tmp_path):
    names = [f"blocks.{index // 20}.part{index % 20}" for index in range(2000)]
    layers = [
        build.report["layers"][0] | {"name": name, "layer": name, "module": name, "cycles": index * 7 % 2003}
        for index, name in enumerate(names)
    ]
    show(driver, page(build.report | {"layers": layers}), tmp_path)
    levels = Select(driver.find_element("id", "level"))
    levels.select_by_index(1)
    assert len(cycles(driver)) == 100
    levels.select_by_index(2)
    assert cycles(driver) == sorted((layer["cycles"] for layer in layers), reverse=True)
    driver.find_element("xpath", "//button[text()='Cycles']").click()
    assert cycles(driver) == sorted(layer["cycles"] for layer in layers)
    driver.find_element("xpath", "//button[text()='Module']").click()
    assert column(driver, 0) == names
    driver.find_element("id", "search").send_keys("BLOCKS.42.")
    assert column(driver, 0) == names[840:860]


def test_a_float_build_has_a_page_without_cycles(driver, tmp_path):
    show(driver, compiled(nn.Linear(4, 2), normal(1, 4), target=FP).files["report.html"], tmp_path)
    assert column(driver, 2, "ports") == ["float32", "float32"]
    assert "Cycles" not in driver.find_element("tag name", "body").text
