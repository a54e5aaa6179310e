"""Follow docs/start/walkthrough.md, and replace its terminal output and pictures with those of these runs.

    python examples/walkthrough/remake.py FOLDER

It works in FOLDER, and keeps any run that is there already. It needs Chromium on the PATH, and a quiet machine.
"""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs/start/walkthrough.md"
IMAGES = HERE.parents[1] / "docs/images"
TUNING = Path("runs/tuned/printed.txt")
# Each picture's run, and the elements of the report at which it begins and ends.
PICTURES = {
    "report": ("runs/0", "header", ".finding >> nth=1"),
    "report-time": ("runs/0", "#time", "#time"),
    "report-tuned": ("runs/tuned", "header", "#tuning"),
}


def versions():
    """Return the script as it is at first, and after each diff of the page."""
    scripts = [(HERE / "train.py").read_text()]
    for diff in re.findall(r"```diff\n(.*?)```", PAGE.read_text(), re.DOTALL):
        lines = diff.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        if scripts[-1].count(before) != 1:
            raise ValueError(f"This diff of {PAGE.name} does not apply to train.py:\n{diff}")
        scripts.append(scripts[-1].replace(before, after))
    return scripts


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return (done.stdout + done.stderr).strip("\n")


def profile(number):
    if not Path(f"runs/{number}").exists():
        Path("train.py").write_text(versions()[number])
        python("-m", "stoker", "profile", "--out", f"runs/{number}", "train.py")


def tune(number):
    if not TUNING.exists():
        Path("train.py").write_text(versions()[number])
        command = [sys.executable, "-m", "stoker", "tune", "--out", TUNING.parent, "train.py"]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        TUNING.write_text("\n".join(map(str.rstrip, printed.strip().splitlines())))


def write_output():
    """Fill the block of text that follows each command of the page."""

    def filled(match):
        if "stoker tune" in match["lead"]:
            return f"{match['lead']}{TUNING.read_text()}\n```"
        command = ["report", match["run"]] if match["run"] else match["compare"].split()
        return f"{match['lead']}{python('-m', 'stoker', *command)}\n```"

    commands = r"stoker (?:profile --out (?P<run>\S+) train\.py|(?P<compare>compare [^\n]*)|tune [^\n]*)"
    pattern = rf"(?P<lead>{commands}\n```\n\n```text\n).*?```"
    PAGE.write_text(re.sub(pattern, filled, PAGE.read_text(), flags=re.DOTALL))


def take_pictures():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 960, "height": 3000}, device_scale_factor=1.5)
        for name, (run, first, last) in PICTURES.items():
            page.goto(Path(run, "report.html").resolve().as_uri())
            # The command begins with the interpreter's full path, which is of no use to a reader.
            page.locator(".top code").evaluate("code => code.textContent = code.textContent.replace(/^\\S*\\//, '')")
            top, bottom = page.locator(first).bounding_box(), page.locator(last).bounding_box()
            clip = {"x": 0, "y": top["y"] - 12, "width": 960, "height": bottom["y"] + bottom["height"] - top["y"] + 22}
            picture = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")
            picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(IMAGES / f"{name}.png", optimize=True)


def main(folder):
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["COLUMNS"] = "90"
    if not Path("photos").exists():
        python(HERE / "make_photos.py")
        Path("train.py").write_text(versions()[-1])
        python("train.py")  # compiles the kernels, so that no profile shows that
    for number in (0, 1, 3):
        profile(number)
    tune(2)
    write_output()
    take_pictures()


if __name__ == "__main__":
    main(*sys.argv[1:])
