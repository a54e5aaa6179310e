"""Run records made by hand, for what this machine cannot do: GPUs, many cores, quotas, a million steps."""

import json
import textwrap

from stoker.report.files import summary_of

SCRIPT = "/job/train.py"


class Process:
    """Plays a host and, with `device`, a GPU that works through what the host queues. Times are seconds."""

    def __init__(self, source, pid=1, device=False, **facts):
        self.source, self.pid, self.device = textwrap.dedent(source), pid, device
        self.events = [{"type": "source", "file": SCRIPT, "text": self.source}, {"type": "facts", "facts": facts}]
        self.now = self.device_free = self.marked = 0
        self.labels, self.stacks = {"other": 0}, {}
        self.tables = {name: [] for name in ("marks", "samples", "updates", "lags")}
        self.usage = {"cpu_s": 0.0, "queued_s": 0.0, "rss": 0}

    def stack(self, text, beneath=""):
        """The stack at the line that holds `text`, which must end in the call that is running."""
        if (text, beneath) not in self.stacks:
            number = self.stacks[text, beneath] = len(self.stacks) + 1
            [(line, code)] = [(n, code) for n, code in enumerate(self.source.split("\n"), 1) if text in code]
            frames = [[SCRIPT, "<module>", "__main__", True, line, line, 0, len(code)]]
            frames += [["/lib.py", *name.split(":")[::-1], False, 1, 1, 0, 0] for name in beneath.split()]
            ids = [1000 * number + n for n in range(len(frames))]
            self.events += [{"type": "frame", "id": n, "frame": frame} for n, frame in zip(ids, frames, strict=True)]
            self.events.append({"type": "stack", "id": number, "frames": ids, "entering": False, "late": True})
        return self.stacks[text, beneath]

    def add(self, kind, /, **fields):
        self.events.append({"type": kind, **fields})

    def site(self, what, text, **fields):
        self.add("site", what=what, at=self.now, stack=self.stack(text), **fields)

    def run(self, label, seconds, at=None, beneath="", queues=0.0, syncs=False, cpu=1.0):
        """`queues` is work left for the device; `syncs` waits for the device first."""
        number = self.labels.setdefault(label, len(self.labels))
        lag = max(0, self.device_free - self.now)
        self.tables["marks"] += [self.now - self.marked, number]
        self.tables["lags"] += [self.now, lag] if self.device else []
        length = round(seconds * 1e6) + (lag if syncs else 0)
        self.device_free = max(self.device_free, self.now) + round(queues * 1e6)
        self.marked, self.now = self.now, self.now + length
        self.usage["cpu_s"] += seconds * cpu
        if at:
            self.tables["samples"] += [self.now - 1, number, self.stack(at, beneath), length, int(length * cpu)]

    def end_step(self):
        self.tables["updates"] += [self.now, 1, 0]
        if len(self.tables["updates"]) < 3000:
            self.add("usage", at=self.now, **self.usage)

    def lines(self):
        header = {"type": "process", "version": 1, "host": "node", "pid": self.pid, "at": 0}
        labels = [{"type": "label", "id": number, "name": name} for name, number in self.labels.items()]
        return [header, *labels, *self.events, {"type": "chunk", "until": self.now, **self.tables}]


def write(folder, *processes, reading=lambda at: {}, **machine):
    """`reading(seconds)` gives what the system's counters say at that time."""
    end = max(process.now for process in processes)
    idle = dict.fromkeys(["cpu_s", "rss", "busy_s", "read_bytes", "written_bytes", "throttled_s"], 0)
    monitor = [
        {
            "type": "process",
            "version": 1,
            "role": "monitor",
            "host": "",
            "pid": 0,
            "at": 0,
            "folder": "/job",
            "cores": 8,
        }
        | machine,
        *({"type": "system", "at": end * n // 40, **idle, **reading(end * n / 40e6)} for n in range(41)),
        {"type": "exit", "at": end, "code": 0},
    ]
    (folder / "record").mkdir(parents=True)
    for name, lines in {"monitor": monitor, **{each.pid: each.lines() for each in processes}}.items():
        (folder / "record" / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def diagnosed(folder, *processes, **options):
    report = summary_of(write(folder, *processes, **options))
    assert "rule-failed" not in str(report["notes"])
    return report
