"""The DTN reporter, from a server's log to reports."""

import re
import time
from collections import Counter
from ipaddress import ip_address

import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st

from spillway.api.reports import Close, Command, Open, Reply
from spillway_bridge import cli
from spillway_bridge.dtn import records, reporter, sessions
from spillway_bridge.dtn.sessions import Fault, Sessions
from spillway_bridge.dtn.tail import Gap, Line, Tail
from support.log_follower import drain
from support.sites import REPOSITORY

LOGS = REPOSITORY / "testing/traces/server-logs"
NG, UPLOAD, REUSE = (
    (LOGS / f"gsi-{name}.log").read_bytes().split(b"\n")[:-1]
    for name in ("log-ng", "3pt-in", "fast-reuse-get")
)
STOR = "STOR /data/genomics/project-x/in/run1.bam"
LOGGED_IN = NG[: next(i for i, line in enumerate(NG) if b'"230 ' in line) + 1]
HEAD = b"ts=2026-12-25T08:49:00.200000Z id=27571 event=globus-gridftp-server."


class Reader:
    """Reads each line `late` seconds after it was written."""

    def __init__(self, trust_clients=True):
        self.faults, self.now = Counter(), 0.0
        addresses = [ip_address("2001:db8:1::10"), ip_address("192.0.2.10")]
        self.sessions = Sessions(addresses, self.faults, trust_clients=trust_clients)

    def read(self, lines, late=0.0, stalled=False):
        found = []
        for line in lines:
            if isinstance(line, bytes) and (record := records.parse(line, self.now)):
                self.now = record.time + late
            found += self.sessions.take(Line(1, line), self.now, 0.0 if stalled else self.now)
        return found


def brief(reports):
    def one(report):
        if isinstance(report, Reply):
            return f"{report.code} {report.text}".strip()
        return report.text if isinstance(report, Command) else report.op

    return list(map(one, reports))


def said(sender, text):
    return HEAD + f'session.message sender={sender} msg="{text}  "'.encode()


def after_login(*lines):
    reader = Reader()
    assert brief(reader.read(LOGGED_IN)) == ["open"]
    return reader.read(lines), reader.faults


@pytest.mark.parametrize(
    ("log", "client", "port"),
    [(NG, "198.51.100.20", "196,73"), (UPLOAD, "198.51.100.30", "198,115")],
)
def test_both_formats_yield_only_what_the_state_machine_needs(log, client, port):
    reader = Reader()
    first, *rest = reader.read(log)
    assert first == Open(
        clock=first.clock,
        session=first.session,
        server="192.0.2.10",
        client=client,
        user="alice",
        subject="CN=Alice Example,O=Example Grid",
    )
    passive = f"227 Entering Passive Mode (192,0,2,10,{port})"
    assert brief(rest) == ["PASV", passive, "ALLO 32768", "200", STOR, "150", "226", "close"]
    assert (rest[-1].lost, reader.faults) == ("", {})


def test_a_stdio_log_reads_the_same_with_the_carriage_returns_that_the_server_writes():
    log = [line + b"\r" for line in REUSE]
    assert brief(Reader().read(log)) == brief(Reader().read(REUSE)) != []


def test_a_stdio_log_yields_nothing_unless_its_clients_are_trusted():
    reader = Reader(trust_clients=False)
    assert reader.read(REUSE) == []
    assert list(reader.faults) == [Fault.FORGEABLE]


def test_a_file_name_in_a_stdio_log_cannot_pass_for_stdio_ng_records():
    reader = Reader(trust_clients=False)
    now = records.parse(NG[0], 0).time
    reader.read([f"[7] {time.ctime(now)} :: 198.51.100.20:9: [CLIENT]: RETR /x".encode()])
    assert reader.read(NG) == []


@pytest.mark.parametrize("log", [NG, UPLOAD], ids=["ng", "stdio"])
def test_sessions_that_share_the_daemons_process_are_not_reported(log):
    reader = Reader()
    assert reader.read(line for line in log if b"inetd" not in line) == []
    assert reader.faults == {Fault.SHARED: 1}


@pytest.mark.parametrize(
    "broken", [b'session.message sender=client msg="SIZE /a', b'transfer.start file="/a']
)
def test_a_record_that_breaks_off_loses_the_session_whose_record_it_swallows(broken):
    line = HEAD.replace(b"27571", b"30000") + broken + said("client", "RETR /data/private/a")
    [close], faults = after_login(line)
    assert (bool(close.lost), faults) == (True, {Fault.MALFORMED: 1})


def test_a_stdio_command_that_breaks_off_does_not_take_a_password_along():
    at = next(i for i, line in enumerate(UPLOAD) if STOR.encode() in line)
    login = next(line for line in REUSE if b"PASS dummy" in line)
    found = Reader().read([*UPLOAD[:at], UPLOAD[at].rstrip() + login])
    assert "dummy" not in repr(found)
    assert found[-1].lost


def test_a_command_that_quotes_a_record_does_not_disturb_that_session():
    line = said("client", f"SIZE /{HEAD.decode()}").replace(b"27571", b"30000", 1)
    assert after_login(line) == ([], {})


def test_a_command_that_waits_for_its_reply_does_not_look_late():
    reader = Reader()
    reader.read([*LOGGED_IN, said("client", "CWD /tape")])
    answered = time.monotonic()
    command, reply = reader.read([said("server", "250 OK")])
    assert answered <= command.clock <= reply.clock


PORT = "PORT 198,51,100,20,195,80"


def exchange(pid, command, reply="200 OK"):
    lines = said("client", command), said("server", reply)
    return [line.replace(b"27571", b"%d" % pid) for line in lines]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("command", "reply", "shared"),
    [
        (PORT, "200 OK", True),
        ("eprt |2|::ffff:198.51.100.20|50000|", "200 OK", True),
        ("SPOR 198,51,100,21,195,80 198,51,100,20,195,80", "200 OK", True),
        ("GET path=/a;port=198,51,100,20,195,80;", "150 Go", True),
        ("PORT 198,51,100,20,194,336", "200 OK", True),
        (PORT, "530 Not logged in", False),
        ("PORT 198,51,100,21,195,80", "200 OK", False),
        ("EPRT |1|198.51.100.20|50001|", "200 OK", False),
    ],
)
def test_an_unreported_session_cannot_borrow_a_reported_ones_port(order, command, reply, shared):
    first, second = [exchange(27571, PORT), exchange(30000, command, reply)][::order]
    found, faults = after_login(*first, *second)
    assert any(isinstance(report, Close) and report.lost for report in found) == shared
    assert faults == ({Fault.AMBIGUOUS: 1} if shared else {})


def test_reported_sessions_share_a_port_until_one_that_was_given_up_uses_it():
    reader = Reader()
    reader.read([*LOGGED_IN, *(line.replace(b"27571", b"30000") for line in LOGGED_IN)])
    assert brief(reader.read([*exchange(27571, PORT), *exchange(30000, PORT)])) == [PORT, "200"] * 2
    found = reader.read(exchange(30000, "RETR /data/a/../b", "150 Go"))
    assert brief(found) == ["close", "close"]


def test_a_port_is_free_once_its_unreported_session_has_ended():
    end = HEAD + b"child.end c.id=30000 exitcode=0"
    assert brief(after_login(*exchange(30000, PORT), end, *exchange(27571, PORT))[0])[-1] == "200"


def records_of(log):
    whole = []
    for line in log:
        if records.parse(line, 0):
            whole.append([])
        whole[-1].append(line)
    return whole


@given(st.randoms(use_true_random=False))
def test_interleaved_sessions_come_apart(chance):
    queues, mixed = [records_of(log) for log in (NG, UPLOAD, REUSE)], []
    while queues := [queue for queue in queues if queue]:
        mixed += chance.choice(queues).pop(0)
    by_session = {}
    for report in Reader().read(mixed):
        by_session.setdefault(report.session, []).append(report)
    alone = [brief(Reader().read(log)) for log in (NG, UPLOAD, REUSE)]
    assert sorted(map(brief, by_session.values())) == sorted(alone)


@pytest.mark.parametrize(
    "command",
    ["PASS hunter2", "pass hunter2", "ACCT hunter2", "DCSC P hunter2", "SITE AUTHZ hunter2"],
)
@pytest.mark.parametrize("reply", ["200 hunter2", "530 hunter2"])
def test_secrets_stay_on_the_host(command, reply):
    lines = said("client", command), said("server", reply), said("client", "hunter")
    found, faults = after_login(*lines, said("server", "500 Invalid command."))
    assert "hunter" not in repr(found).lower()
    assert not faults


@given(st.sampled_from(["", "PASS", "user", "SITE", "RETR", "CWD"]), st.text(max_size=30))
@example("PASS", "WORD")
def test_no_command_that_the_server_refuses_disturbs_the_reporter(start, rest):
    command = start + re.sub(r'[\r\n"\0]', "", rest)
    found, _ = after_login(said("client", command), said("server", "500 Invalid command."))
    assert found == [] or command.upper().startswith("RETR")


def test_a_log_that_shows_no_login_gets_one_hint(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reporter, "QUIET_HINT_AFTER", 0)
    quiet = reporter.Reporter(tmp_path / "log", False, None)
    for _ in range(2):
        quiet._log_faults(Reader().sessions)
    assert caplog.text.count(sessions.OPTIONS) == 1


def test_a_command_that_may_remap_paths_is_reported_without_its_argument():
    found, _ = after_login(said("client", "SITE symlinkto /a"), said("server", "200 OK."))
    assert brief(found) == ["SITE SYMLINKTO", "200"]


def test_the_working_directory_gets_its_quotes_back():
    found, _ = after_login(said("client", "PWD"), said("server", "257 '/a b' is current."))
    assert brief(found) == ["PWD", '257 "/a b" is current.']


def test_a_long_credential_and_a_refusal_of_an_unlogged_command_do_no_harm():
    cut = HEAD + b'session.message sender=client msg="DCSC P abc *** TRUNCATED 4000 bytes'
    rest = said("server", "200 OK"), said("server", "501 Syntax"), said("client", "RETR /a")
    assert brief(after_login(cut, *rest)[0]) == ["RETR /a"]


@pytest.mark.parametrize(
    "lines",
    [
        [HEAD + b'session.message sender=client msg="RETR /data/a *** TRUNCATED 9 bytes'],
        [HEAD + b'session.message sender=client msg="RETR /data/a'],
        [HEAD[: HEAD.index(b"event")] + said("server", "150 Go")],
        [said("client", "RETR /data/a/b/../../c")],
        [said("client", "CWD   /data/a")],
        [said("client", "GET path=/data/a;")],
        [said("client", "NOOP"), said("client", "RETR /data/a")],
        [said("server", "150 Go")],
        [said("client", "NOOP"), said("server", "150 Go")],
        [said("client", "RETR /data/a").replace(b"00.2", b"00.0")],
        [HEAD + b'session.authz.end localuser=bob DN="/CN=Bob" status=0'],
        [HEAD + b"session.start remotehost=198.51.100.9:1"],
        [HEAD.replace(b"27571", b"27553") + b"child.end c.id=27571 signal=11"],
        [Gap.TRUNCATED],
    ],
)
def test_doubt_loses_the_session(lines):
    [close], _ = after_login(*lines, said("client", "RETR /data/b"))
    assert close.lost


def test_a_newline_in_a_stdio_command_loses_the_session():
    log = b"\n".join(REUSE).replace(b"RETR /data/private/", b"RETR /data/private/\n")
    *_, before, close = Reader().read(log.split(b"\n"))
    assert (before.text, close.lost) == ("RETR /data/private/", "a line of its log cannot be read")


def test_a_stdio_reply_of_several_lines_is_one_report():
    one = b"227 Entering Passive Mode (192,0,2,10,198,115)"
    several = b"229-Striped\r\n 192,0,2,10,198,115\r\n229 End"
    log = b"\n".join(UPLOAD).replace(one, several).split(b"\n")
    assert "229 Striped\n 192,0,2,10,198,115\n229 End" in brief(Reader().read(log))


def test_a_session_in_clear_text_is_left_to_the_sensors():
    assert (
        Reader().read(line.replace(b"/O=Example Grid/CN=Alice Example", b"") for line in NG) == []
    )


def test_a_client_that_is_logged_by_name_has_no_address():
    first, *_ = Reader().read(line.replace(b"[::ffff:198.51.100.20]", b"a.example") for line in NG)
    assert (first.client, str(first.server)) == (None, "192.0.2.10")


def test_a_subject_is_spelt_as_in_x509_log():
    assert records.subject_of("/O=A, Inc./CN=host/dtn") == "CN=host/dtn,O=A\\, Inc."


@pytest.mark.parametrize("log", [NG, UPLOAD], ids=["ng", "stdio"])
@pytest.mark.parametrize(("stalled", "fault"), [(False, Fault.BUFFERED), (True, Fault.BEHIND)])
def test_old_lines_are_never_reported(log, stalled, fault):
    reader = Reader()
    assert reader.read(log, late=5, stalled=stalled) == []
    assert list(reader.faults) == [fault]


def test_a_buffered_log_loses_its_sessions_and_is_not_believed_when_it_looks_fresh():
    reader = Reader()
    reader.read(LOGGED_IN)
    [close] = reader.read([said("client", "RETR /a")], late=5)
    assert close.lost
    assert reader.read(NG) == []
    assert len(reader.read(line.replace(b"T08:", b"T09:") for line in NG)) == 9


@pytest.mark.parametrize("log", [NG, UPLOAD], ids=["ng", "stdio"])
def test_a_terse_log_is_noticed(log):
    reader, dialogue = Reader(), (b"session.message", b"[CLIENT]", b"[SERVER]")
    kept = [whole for whole in records_of(log) if not any(word in whole[0] for word in dialogue)]
    assert reader.read(line for whole in kept for line in whole) == []
    assert reader.faults == {Fault.NO_DIALOGUE: 1}


def test_the_quietest_session_makes_room(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    reader = Reader()
    found = reader.read(line.replace(b"27571", b"%d" % n) for n in (1, 2, 3) for line in LOGGED_IN)
    assert brief(found) == ["open", "open", "close", "open"]
    assert (found[2].session, reader.faults) == (found[0].session, {Fault.TOO_MANY_SESSIONS: 1})


NOISE = st.binary(max_size=200).map(lambda noise: noise.replace(b"\n", b""))
BAD_LINES = st.one_of(
    NOISE.map(lambda noise: (b"\xff" + noise, Fault.NOT_UTF8)),
    NOISE.map(lambda noise: (said("client", "RETR /a") + b"\xff" + noise, Fault.NOT_UTF8)),
    st.text('abc ="[]', max_size=50).map(lambda text: (text.encode(), Fault.MALFORMED)),
    st.integers(0, 88).map(lambda n: (said("client", "RETR /a")[: n % 60], Fault.MALFORMED)),
    st.integers(4096, 300_000).map(lambda n: (HEAD + b"x" * n, Fault.LINE_TOO_LONG)),
)


@given(BAD_LINES, st.integers(len(LOGGED_IN), len(NG) - 4), st.integers(1, 100_000))
def test_a_bad_line_is_counted_and_skipped_and_the_next_session_is_read(
    tmp_path_factory, bad, at, piece
):
    (line, fault), path = bad, tmp_path_factory.mktemp("log") / "log"
    second = [each.replace(b"27571", b"30000") for each in NG]
    content = b"\n".join([*NG[:at], line, *NG[at:], *second, b""])
    path.touch()
    follower, reader, found = Tail(path), Reader(), []
    piece = max(piece, len(content) // 200)
    with path.open("ab", buffering=0) as file:
        for start in range(0, len(content), piece):
            file.write(content[start : start + piece])
            found += reader.read(drain(follower))
    follower.close()
    whole = brief(Reader().read(NG))
    assert brief(found) == [*brief(Reader().read(NG[:at])), "close", *whole]
    assert found[-len(whole) - 1].lost
    assert reader.faults == {fault: 1}


@given(st.sampled_from([NG, UPLOAD, REUSE]), st.data())
def test_no_damage_to_a_log_lets_out_a_password_or_a_report_of_no_session(log, data):
    content = bytearray(b"\n".join(log))
    for _ in range(data.draw(st.integers(1, 6))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.integers(0, 40))] = data.draw(st.binary(max_size=8))
    live = set()
    for report in Reader().read(bytes(content).split(b"\n")):
        assert "dummy" not in report.model_dump_json()
        assert (report.session in live) != isinstance(report, Open)
        if isinstance(report, Open | Close):
            live ^= {report.session}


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
