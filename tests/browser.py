"""Real Chromium, for the tests of report.html."""

import os
import shutil

import pytest
from selenium import webdriver

FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


def chromium(profile):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install chromium and chromedriver, as .ci/run does")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    as_root = ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in (*FLAGS.split(), "disable-sync", "window-size=1280,1100", f"user-data-dir={profile}", *as_root):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def set_scheme(driver, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
