"""Later phases through the real command: what the second run may not do, each way to launch, and the report."""

import socket
import subprocess
import sys
import textwrap

import pytest

from tests.forking import command_in_forks
from tests.servers import received
from tests.support import PRELUDE

GAN = (
    PRELUDE
    + """
G, D = nn.Linear(3, 3), nn.Linear(3, 1)
opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.01), torch.optim.SGD(D.parameters(), 0.01)
def update(step):
    fake = G(torch.randn(4, 3))
    loss = fake.pow(2).mean()
    if step >= 50_000:  # gate
        loss = loss - D(fake).mean()
        opt_d.zero_grad()
        D(fake.detach()).mean().backward()  # late
        opt_d.step()  # late
    opt_g.zero_grad()
    loss.backward()
    opt_g.step()
"""
)
LOOP = "for step in range(100_000):\n    update(step)\n"


def marked(path, word):
    return [number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith(f"# {word}")]


def assert_found_late(ran, path):
    (finding,) = ran.json["findings"]
    assert (finding["rule"], finding["phase"]) == (
        "step-before-backward",
        {"file": path.name, "line": marked(path, "gate")[0]},
    ), ran.err
    assert (ran.status, ran.json["unreached"]) == (1, [])


@pytest.mark.skipif(sys.platform != "linux", reason="native sockets are refused only on Linux")
def test_code_after_a_jump_leaves_no_trace(project, graphcheck_run, tmp_path):
    kept = tmp_path / "kept"
    kept.mkdir()
    (kept / "best.pt").write_text("real")
    with socket.create_server(("127.0.0.1", 0)) as server:
        path = project(
            f"""
            import ctypes, os, socket, struct, subprocess, sys
            from contextlib import suppress
            address = "127.0.0.1", {server.getsockname()[1]}
            session = socket.create_connection(address)
            libc = ctypes.CDLL(None)
            def natively():
                handle = libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
                where = struct.pack("=H", socket.AF_INET) + struct.pack(">H4B8x", address[1], 127, 0, 0, 1)
                libc.connect(handle, where, len(where))
            def publish():
                print("late"), print("late", file=sys.stderr), os.write(1, b"late")
                for attempt in (
                    lambda: open("{kept}/best.pt", "w").write("late"),
                    lambda: torch.save(G, "{kept}/new.pt"),
                    lambda: subprocess.run(["touch", "{kept}/touched"]),
                    lambda: os.system("touch {kept}/touched"),
                    lambda: session.sendall(b"late"),
                    lambda: socket.create_connection(address).sendall(b"late"),
                    natively,
                ):
                    with suppress(OSError):
                        attempt()
            for step in range(100_000):
                if step >= 50_000:  # gate
                    publish()
                update(step)
            """,
            prelude=GAN,
        )
        ran = graphcheck_run("--writable", kept, "train.py")
        assert received(server) == [b"", b""]  # the session, which each of the two runs opens at its start
    assert ran.rules == ["step-before-backward"]
    assert ran.json["findings"][0]["phase"]["line"] in marked(path, "gate")
    assert {file.name: file.read_text() for file in kept.iterdir()} == {"best.pt": "real"}
    assert "late" not in (ran.out + ran.err).replace("later", "").replace("# late", "")


def test_a_loader_with_workers(project, graphcheck_run):
    path = project(
        """
        loader = torch.utils.data.DataLoader(torch.randn(20_000, 3), batch_size=2, num_workers=1)
        for epoch in range(10):
            for index, batch in enumerate(loader):
                update(epoch * len(loader) + index)
        """,
        prelude=GAN,
    )
    assert_found_late(graphcheck_run("train.py"), path)


def test_a_function_that_counts_its_calls(project, graphcheck_run):
    path = project("calls = 0\ndef train_step():\n    global calls\n    calls += 1\n    update(calls)\n", prelude=GAN)
    assert_found_late(graphcheck_run("train.py:train_step"), path)


def test_ranks_jump_together(project, graphcheck_run):
    path = project(
        f"""
        torch.distributed.init_process_group("gloo")
        G = nn.parallel.DistributedDataParallel(G)
        {textwrap.indent(LOOP, " " * 8).lstrip()}
        """,
        prelude=GAN,
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port
    ran = graphcheck_run("--ignore", "repeated-data", "-m", *launcher, "train.py")  # both have one seed
    assert_found_late(ran, path)
    assert ran.json["findings"][0]["ranks"] == [0, 1]


@pytest.mark.parametrize(("options", "status"), [(["--no-jump", "--strict"], 2), (["--allow-writes"], 0)])
def test_without_a_jump_the_late_calls_are_named(options, status, project, graphcheck_run):
    path = project(LOOP, prelude=GAN)
    ran = graphcheck_run(*options, "train.py")
    assert (ran.status, ran.json["findings"]) == (status, [])
    assert ran.json["unreached"] == [{"file": "train.py", "line": line} for line in marked(path, "late")]
    assert "`step >= 50_000` to be true" in ran.err
    assert "2 training calls never ran" in ran.err.splitlines()[-1]


def test_a_run_to_the_end_does_not_jump(project, graphcheck_run):
    project(LOOP.replace("100_000", "20"), prelude=GAN)
    ran = graphcheck_run("--to-end", "train.py")
    assert (ran.status, ran.json["steps"], len(ran.json["unreached"])) == (0, {"opt_g": 20}, 2)


def test_the_report_begins_below_a_progress_bar(project, graphcheck_run):
    project("from tqdm import tqdm\nfor step in tqdm(range(100_000)):\n    update(step)\n", prelude=GAN)
    assert "\nerror[step-before-backward]" in graphcheck_run("--fail-fast", "train.py").err


def test_no_baseline_is_written_if_a_later_phase_was_not_reached(project, graphcheck_run):
    path = project("""
        net = nn.Linear(3, 1)
        opt = torch.optim.SGD(net.parameters(), 0.01)
        batches = []
        for step in range(10_000):
            batches.append(torch.randn(4, 3))
            loss = net(batches[-1]).square().mean()
            if step > 5000:
                loss = loss + net(batches[step - 10]).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
    """)
    ran = graphcheck_run("--baseline", "flow.toml", "--update-baseline", path.name)
    assert "flow.toml was not written, because not all later phases were reached" in ran.err
    assert ran.status == 2 and not list(path.parent.rglob("flow.toml"))


def test_fix_repairs_a_late_phase(project):
    path = project(LOOP.replace("100_000", "50_003"), prelude=GAN)
    ran = command_in_forks(path, "fix", "--apply")
    assert (ran.status, ran.json["repair"]["verdict"], ran.json["repair"]["applied"]) == (0, "exact", True), ran.err
    assert path.read_text().count("if step >= 50_000") == 2
    assert "compared, with 1 later phase\n" in ran.err
    path.write_text(path.read_text().replace("range(50_003)", "range(49_997, 50_003)"))
    assert subprocess.run([sys.executable, path], capture_output=True).returncode == 0
