"""Headless Chromium, driven through the pipes of its DevTools protocol."""

import fcntl
import itertools
import json
import os
import select
import signal

from support import require_program

FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]  # fmt: skip


class Browser:
    def __init__(self, folder, width=1440, height=900):
        program = require_program("chromium")
        flags = [*FLAGS, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        (commands, self._commands), (self._replies, replies) = os.pipe(), os.pipe()
        # It reads descriptor 3 and writes 4, which these must not be already.
        theirs = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in (commands, replies)]
        actions = [(os.POSIX_SPAWN_DUP2, end, 3 + i) for i, end in enumerate(theirs)]
        self._pid = os.posix_spawn(
            program, [program, *flags], os.environ, file_actions=actions, setpgroup=0
        )
        for end in (commands, replies, *theirs):
            os.close(end)
        self._numbers, self._unread, self._session, self.events = itertools.count(1), b"", {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")
        self.resize(width, height)

    def close(self):
        os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._commands)
        os.close(self._replies)

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], 120)[0], "Chromium does not answer"
            chunk = os.read(self._replies, 1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def send(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(request).encode() + b"\0")
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)

    def open(self, path):
        self.events.clear()
        self.send("Page.navigate", url=path.absolute().as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        # After the first frames, the page has followed its own size.
        self.value("new Promise(f => requestAnimationFrame(() => requestAnimationFrame(f)))")

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def value(self, code):
        result = self.send(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, code="e.textContent"):
        return self.value(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {code})"
        )

    def rectangles(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def click(self, selector, position=0):
        """With the mouse, so whatever covers the element would get it."""
        found = f"document.querySelectorAll({json.dumps(selector)})[{position}]"
        self.value(f"{found}.scrollIntoView({{block: 'nearest'}})")
        box = self.rectangles(selector)[position]
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
