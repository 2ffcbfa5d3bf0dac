"""The DTN reporter, from a server's log and a real process's open files to reports."""

import os
import time
from collections import Counter
from contextlib import ExitStack
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.api.reports import Close
from spillway_bridge import cli, events
from spillway_bridge.dtn import processes, records, reporter, sessions
from spillway_bridge.dtn.records import Kind
from spillway_bridge.dtn.sessions import Fault, Sessions
from spillway_bridge.dtn.tail import Gap, Line
from support.server_process import ServerProcess
from support.sites import REPOSITORY

NAME = "/O=Example Grid/CN=Alice Example"
LOGIN = f"DN {NAME} successfully authorized.", "User alice successfully authorized."


def starts(path):
    return f'Starting to transfer "{path}".'


def finishes(path):
    return f'Finished transferring "{path}".'


class Reader:
    """Has a clock of its own, which is a second behind, so that new processes count as new."""

    def __init__(self, monkeypatch, trust_log=False):
        self.uptime = time.clock_gettime(time.CLOCK_BOOTTIME) - 1
        monkeypatch.setattr(sessions, "_uptime", lambda: self.uptime)
        self.faults = Counter()
        self.sessions = Sessions(self.faults, trust_log=trust_log)

    def take(self, *lines, now=None):
        """Return the reports for these lines, and for a look at every process."""
        self.uptime += 1000
        lines = (line.encode() if isinstance(line, str) else line for line in lines)
        found = [r for line in lines for r in self.sessions.take(Line(1, line), now or time.time())]
        return [*found, *self.sessions.look()]

    def read(self, server, *bodies, late=0):
        now = time.time()
        head = f"[{server.pid}] {time.ctime(now - late)} :: "
        return self.take(*(head + body for body in bodies), now=now)


@pytest.fixture
def reader(monkeypatch):
    return Reader(monkeypatch)


@pytest.fixture
def spawn():
    with ExitStack() as stack:

        def spawned(*arguments):
            server = ServerProcess(*arguments)
            stack.callback(server.stop)
            return server

        yield spawned


@pytest.fixture
def server(reader, spawn):
    made = spawn()
    assert [report.op for report in reader.read(made, *LOGIN)] == ["open"]
    return made


@pytest.fixture
def files(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("12345")
    return [str(tmp_path.resolve() / name) for name in "ab"]


def brief(reports):
    return [(r.paths, r.verified, sorted(c.local_p for c in r.connections)) for r in reports]


@pytest.mark.parametrize("name", ["gsi-log-ng", "gsi-3pt-in"])
def test_both_formats_of_the_real_server_give_the_login_and_the_path(name):
    lines = (REPOSITORY / f"testing/traces/server-logs/{name}.log").read_text().splitlines()
    found = [record for line in lines if (record := records.parse(line, 0))]
    texts = {record.kind: record.text for record in found}
    assert texts[Kind.AUTHORIZED] == "alice"
    assert (texts.get(Kind.CERTIFIED) or found[0].name) == NAME
    assert texts[Kind.STARTED] == "/data/genomics/project-x/in/run1.bam"
    assert found[-1].kind is Kind.FINISHED


def test_a_login_has_the_addresses_of_the_control_channel(reader, spawn):
    [login] = reader.read(spawn(), *LOGIN)
    assert (str(login.server), str(login.client)) == ("127.0.0.1", "127.0.0.1")
    assert (login.user, login.subject) == ("alice", "CN=Alice Example,O=Example Grid")


def test_a_login_in_the_ng_format_is_reported(reader, spawn):
    moment = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    head = f"ts={moment} id={spawn().pid} event=globus-gridftp-server.session.authz.end"
    [login] = reader.take(f'{head} localuser=alice DN="{NAME}" status=0')
    assert login.user == "alice"


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("B80D0120000001000000000010000000:C350", "2001:db8:1::10"),
        ("0000000000000000FFFF00000A0200C0:C350", "192.0.2.10"),
    ],
)
def test_the_kernels_ipv6_addresses_are_read(text, address):
    assert tuple(map(str, processes._end(text))) == (address, "50000")


@pytest.mark.parametrize(("mode", "direction", "size"), [("rb", "send", 5), ("ab", "receive", 0)])
def test_a_transfer_has_its_own_connections_and_direction(
    reader, server, spawn, files, mode, direction, size
):
    spawn().connect()
    server.open(files[0], mode)
    port = server.connect()
    [transfer] = reader.read(server, starts(files[0]))
    assert brief([transfer]) == [(files[:1], True, [port])]
    assert (transfer.direction, transfer.size) == (direction, size)
    assert reader.take() == []
    second = server.connect("stream")
    assert brief(reader.take()) == [(files[:1], True, sorted([port, second]))]


def test_a_connection_that_opens_between_transfers_waits_for_the_second(reader, server, files):
    server.open(files[0])
    server.connect()
    reader.read(server, starts(files[0]))
    server.do("file.close()")
    port = server.connect()
    assert reader.read(server, finishes(files[0])) == []
    server.open(files[1])
    assert brief(reader.read(server, starts(files[1]))) == [(files[1:], True, [port])]


@pytest.mark.parametrize("finished", [False, True])
def test_another_file_on_a_reused_connection_is_reported_before_the_log_has_it(
    reader, server, files, finished
):
    server.open(files[0])
    server.connect()
    reader.read(server, starts(files[0]))
    server.open(files[1])
    [transfer] = reader.read(server, *[finishes(files[0])] * finished)
    assert transfer.paths == files[finished:]


def test_a_file_that_was_over_before_the_look_is_still_reported(reader, server, files):
    server.open(files[0])
    port = server.connect()
    found = reader.read(server, starts("/private/x"), finishes("/private/x"), starts(files[0]))
    assert brief(found) == [(["/private/x"], False, [port]), (files[:1], True, [port])]


def test_a_link_is_reported_with_the_file_that_it_leads_to(reader, server, files, tmp_path):
    (tmp_path / "link").symlink_to(files[1])
    server.open(tmp_path / "link")
    server.connect()
    [transfer] = reader.read(server, starts(tmp_path / "link"))
    assert transfer.paths == [str(tmp_path / "link"), files[1]]


def test_a_forged_path_cannot_hide_the_open_file(reader, server, files):
    server.open(files[1])
    server.connect()
    found = reader.read(server, starts(files[1]), finishes(files[1]), starts(files[0]))
    assert found[-1].paths == files


def test_an_ambiguous_join_names_every_file_and_no_direction(reader, server, files):
    server.open(files[0])
    server.open(files[1], name="other")
    server.connect()
    [transfer] = reader.read(server, starts("/c"))
    assert (sorted(transfer.paths), transfer.direction) == (sorted(["/c", *files]), None)


def test_a_file_that_was_open_at_the_login_is_no_transfer(reader, spawn, files):
    server = spawn()
    server.open(files[0])
    reader.read(server, *LOGIN)
    server.connect()
    assert [each.verified for each in reader.read(server, starts(files[0]))] == [False]


@pytest.mark.parametrize("trusted", [False, True])
def test_without_an_open_file_only_a_trusted_log_counts(monkeypatch, spawn, tmp_path, trusted):
    reader, server = Reader(monkeypatch, trusted), spawn()
    reader.read(server, *LOGIN)
    server.do(f"folder = os.open({str(tmp_path)!r}, os.O_RDONLY)")
    server.connect()
    assert [each.verified for each in reader.read(server, starts(tmp_path))] == [trusted]


def test_a_name_that_is_not_utf8_reaches_zeek_as_text(reader, server, tmp_path):
    path = os.fsdecode(bytes(tmp_path) + b"/a \xff")
    server.open(path, "wb")
    server.connect()
    [transfer] = reader.read(server, 'Starting to transfer "/cut')
    relayed = SimpleNamespace(feed="f", seq=1, report=transfer)
    assert events.report(relayed).args[4] == f"? {tmp_path}/a%20%EF%BF%BD"


def test_a_session_ends_with_its_process(reader, server):
    server.stop()
    assert [(each.op, each.lost) for each in reader.take()] == [("close", "")]


@pytest.mark.parametrize("forged", [LOGIN, LOGIN[:1], LOGIN[1:]])
def test_a_second_login_loses_the_session_for_good(reader, server, files, forged):
    assert [each.lost for each in reader.read(server, *forged)] == ["it logs in a second time"]
    server.open(files[0])
    server.connect()
    assert reader.read(server, *LOGIN, starts(files[0])) == []


def test_a_certificate_that_is_forged_before_the_real_one_loses_the_session(reader, spawn):
    assert reader.read(spawn(), "DN /CN=root successfully authorized.", *LOGIN) == []


def test_a_process_whose_real_login_may_have_been_missed_is_not_reported(reader, spawn):
    server = spawn()
    reader.take(Gap.TRUNCATED)
    assert reader.read(server, *LOGIN) == []


def test_a_session_in_clear_text_is_left_to_the_sensors(reader, spawn):
    server = spawn()
    assert reader.read(server, LOGIN[1]) + reader.read(server, *LOGIN) == []


@pytest.mark.parametrize("gap", Gap)
def test_lost_lines_lose_the_session(reader, server, gap):
    assert [each.lost for each in reader.take(gap)] == [gap.value]
    assert reader.faults[Fault[gap.name]] == 1


@pytest.mark.parametrize("late", [3, -3])
def test_a_late_record_loses_its_own_session(reader, server, spawn, late):
    assert reader.read(spawn(), *LOGIN, late=late) == []
    assert [each.op for each in reader.read(server, starts("/a"), late=late)] == ["close"]
    assert reader.faults[Fault.LATE] == 3


def test_a_record_that_another_swallows_loses_its_session(reader, server):
    [close] = reader.take(f"[1] Thu Jan [{server.pid}] {time.ctime()} :: {starts('/a')}")
    assert close.lost == "a line of its log cannot be read"


def test_a_process_without_a_control_channel_is_not_reported(reader, spawn):
    server = spawn()
    server.do("control = socket.socket(fileno=os.dup(0)).makefile('rw'); os.close(0)")
    assert reader.read(server, *LOGIN) == []
    assert reader.faults[Fault.SHARED] == 1


def test_a_process_that_is_not_there_is_counted(reader):
    assert reader.read(SimpleNamespace(pid=2**23), *LOGIN) == []
    assert reader.faults[Fault.GONE] == 1


def test_sessions_beyond_the_limit_are_skipped(reader, spawn, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 1)
    first, second = spawn(), spawn()
    assert len(reader.read(first, *LOGIN) + reader.read(second, *LOGIN)) == 1
    assert reader.faults[Fault.TOO_MANY_SESSIONS] == 1


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from([*LOGIN, starts("/a"), "PASS ", ""]), st.text())))
def test_no_text_in_the_log_verifies_a_path_that_is_not_open(spawn, lines):
    with pytest.MonkeyPatch.context() as monkeypatch:
        reader, server = Reader(monkeypatch), spawn()
        reader.read(server, *LOGIN)
        server.connect()
        found = reader.read(server, starts("/a"), *(start + rest for start, rest in lines))
        server.stop()
    assert found
    assert all(isinstance(report, Close) or not report.verified for report in found)


def test_a_log_that_shows_no_login_gets_one_hint(reader, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reporter, "QUIET_HINT_AFTER", 0)
    quiet = reporter.Reporter(tmp_path / "log", False, None)
    for _ in range(2):
        quiet._log_faults(reader.sessions)
    assert caplog.text.count(sessions.OPTIONS) == 1


def test_a_subject_is_spelt_as_in_x509_log():
    assert records.subject_of("/O=A, Inc./CN=host/dtn") == "CN=host/dtn,O=A\\, Inc."


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("dtn --log x --check", ""),
        ("dtn --check", "--log"),
        ("dtn --log x --url ftp://x --check", "URL must be like"),
        ("--check dtn --log x", "put the options after `dtn`"),
    ],
)
def test_the_command_checks_its_settings(arguments, complaint):
    result = CliRunner().invoke(cli.main, arguments.split(), env={"SPILLWAY_TOKEN": "t" * 20})
    assert (result.exit_code, complaint in result.output) == (2 if complaint else 0, True)
