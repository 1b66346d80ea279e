"""Real child processes write in every way we know, and the files that the tests made must not change."""

import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from graphcheck.agent.protection import setup
from graphcheck.runner.protection import lifecycle as protection
from graphcheck.runner.protection import remarks
from graphcheck.sandbox.linux import landlock
from tests.sandbox import BARE, CONFINED, can_confine
from tests.support import require

REPOSITORY = Path(__file__).parents[2]
each_level = pytest.mark.parametrize("kernel", [BARE, "landlock", "mount+landlock"])


class Project:
    def __init__(self, root, cleanup):
        self.root, self.folder, self.cleanup = root, root / "project", cleanup
        self.environment = {"HOME": str(root / "home"), "XDG_CACHE_HOME": str(root / "home/.cache")}
        for name in ("last.pt", "log.txt", "notes.txt", "logs/old.txt", "logs/deep/older.txt", "data/a.txt"):
            self.write(name, f"real {name}")
        self.write("helper.py", "VALUE = 1")
        self.write("../outside/kept.txt", "kept")
        (self.folder / "shortcut").symlink_to("../outside")
        # Early imports bind the original functions, as a .pth file's would.
        startup = f"import glob, pathlib, tarfile, tempfile; from {setup.__name__} import install; install()"
        self.write("../site/sitecustomize.py", startup)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def snapshot(self):
        return {
            path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in self.root.rglob("*")
        }

    def launch(self, argv, *, kernel="landlock", writable=(), exit_code=0):
        scratch = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        added = protection.prepare(scratch, writable, [self.folder])
        if not can_confine(kernel):
            pytest.skip(f"this kernel cannot stand in for one with {kernel}")
        argv = [sys.executable, "-I", CONFINED, kernel, "/", *protection.command(argv)]
        search_path = os.pathsep.join([str(self.root / "site"), str(REPOSITORY)])
        environment = {**os.environ, **self.environment, **added, "PYTHONPATH": search_path}
        self.result = subprocess.run(argv, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert self.result.returncode == exit_code, self.result.stderr
        return protection.summarize(scratch)

    def dry_run(self, script, **options):
        """Run `script` protected, and check that nothing changed."""
        self.write("train.py", script)
        before = self.snapshot()
        summary = self.launch([sys.executable, "train.py"], **options)
        assert self.snapshot() == before
        return summary


@pytest.fixture
def project(tmp_path):
    with ExitStack() as cleanup:
        yield Project(tmp_path.resolve(), cleanup)


# Each line prints its value or its error, and a plain run on the real files is the reference.
FILE_OPERATIONS = """
    import glob, helper, io, logging, os, pickle, shutil, sqlite3, subprocess, sys, tarfile, tempfile, traceback
    from pathlib import Path

    def put(name, text="new", mode="w"):
        with open(name, mode) as file:
            file.write(text)
        return file.name

    def get(name):
        return Path(name).read_text()

    def tree():
        return sorted((folder, sorted(folders), sorted(files)) for folder, folders, files in os.walk("."))

    def query(name, statement, **options):
        with sqlite3.connect(name, **options) as database:
            return database.execute(statement).fetchall()

    for line in '''
        get("missing")
        put("last.pt"), get("last.pt"), os.path.getsize("last.pt")
        put("log.txt", "+", "a"), get("log.txt"), put("log.txt", "R", "r+"), get("log.txt")
        put("notes.txt", mode="x")
        put("fresh", mode="x"), put(b"bytes"), sorted(os.listdir(b"."))
        put("missing", mode="r+")
        put("missing/file")
        put("notes.txt/file")
        put("logs")
        put("")
        os.path.exists(""), os.path.exists("missing/../last.pt"), os.path.exists("last.pt/"), os.access("no/no", 0)
        put("shortcut/kept.txt"), get("../outside/kept.txt"), put("shortcut/../sibling"), get("../sibling")
        io.FileIO("notes.txt", "a").write(b"raw"), get("notes.txt"), isinstance(open("log.txt", "rb").raw, io.FileIO)
        os.mkdir("logs")
        os.rmdir("logs")
        os.remove("logs")
        os.rmdir("log.txt")
        shutil.rmtree("shortcut")
        shutil.copytree("logs", "backup"), put("logs/deep/new.txt"), os.remove("logs/old.txt"), tree()
        os.remove("logs/old.txt")
        os.rename("backup", "logs")
        os.rename("fresh", "logs")
        os.rename("logs", "logs/deep/inside")
        os.rename("logs", "moved"), tree(), get("moved/deep/older.txt")
        os.makedirs("logs/deep"), tree(), os.path.exists("logs/deep/older.txt")
        shutil.rmtree("logs"), shutil.move("backup", "logs"), get("logs/old.txt"), tree()
        put("next.tmp", "next"), os.replace("next.tmp", "last.pt"), get("last.pt"), os.path.exists("next.tmp")
        os.symlink("data/a.txt", "latest"), put("latest", "!", "a"), get("data/a.txt"), os.readlink("latest")
        os.path.relpath(os.path.realpath("latest")), os.remove("latest"), get("data/a.txt")
        os.symlink("loop", "loop"), get("loop")
        os.remove("loop"), os.link("helper.py", "twin"), put("twin", "#", "a"), get("helper.py")
        os.remove("shortcut"), os.listdir("../outside"), os.mkdir("shortcut"), os.listdir("shortcut")
        os.chmod("train.py", 0o600), os.utime("train.py", (1, 2)), os.stat("train.py")[0::8]
        os.fchmod(os.open("runs.db", os.O_RDONLY), 0o640), os.stat("runs.db").st_mode
        os.truncate("notes.txt", 2), get("notes.txt"), Path("touched").touch(), shutil.copy2("notes.txt", "data")
        os.unlink("a.txt", dir_fd=os.open("data", os.O_RDONLY)), sorted(glob.glob("**/*.txt", recursive=True))
        sorted(Path().rglob("*.txt")), sorted((e.path, e.is_dir(), e.is_symlink()) for e in os.scandir())
        os.makedirs("out/1"), os.chdir("out/1"), os.getcwd().split("/")[-3:], put("here"), get("../../log.txt")
        sorted(os.listdir("../../../site"))[-1], [e.name for e in os.scandir("../../../outside")], os.chdir("../..")
        subprocess.check_output([sys.executable, "-c", "print(open('here').read()); open('sub', 'w')"], cwd="out/1")
        tempfile.NamedTemporaryFile(dir=".").close(), tempfile.TemporaryFile(dir="data").close()
        tempfile.TemporaryDirectory(dir=".").cleanup(), put(name := tempfile.mktemp()) and shutil.move(name, "temp")
        tarfile.open("a.tar", "w").close(), os.path.getsize("a.tar")
        logging.basicConfig(filename="log.txt"), logging.error("logged"), get("log.txt")
        query("runs.db", "insert into runs values (2)"), query("file:runs.db?mode=ro", "select * from runs", uri=True)
        query("new.db", "create table t (x)"), query(":memory:", "select 1")
        [pickle.loads(pickle.dumps(f)) is f for f in (open, os.stat, os.remove, os.system, sqlite3.connect)]
        os.stat in os.supports_fd, os.open in os.supports_dir_fd, type("Holder", (), {"f": os.stat})().f(".").st_mode
        shutil.rmtree("data"), put("data"), get("data"), tree()
    '''.strip().splitlines():
        try:
            print(eval(line.strip()))
        except OSError as error:
            print(line.strip(), type(error), error, [f.name for f in traceback.extract_tb(error.__traceback__)][:3])
"""


def printed_by(project):
    """Python 3.10 keeps the frame that raises an error again."""
    text = project.result.stdout
    return (text.replace(", '__call__'", "") if sys.version_info < (3, 11) else text).splitlines()


@each_level
def test_file_operations_behave_as_on_real_files(project, kernel):
    with closing(sqlite3.connect(project.folder / "runs.db")) as database:
        database.executescript("create table runs (x); insert into runs values (1)")
    project.dry_run(FILE_OPERATIONS, kernel=kernel)
    plain = subprocess.run([sys.executable, "-B", "train.py"], cwd=project.folder, capture_output=True, text=True)
    assert plain.returncode == 0, plain.stderr
    assert printed_by(project) == plain.stdout.splitlines()


@each_level
def test_a_killed_run_changes_nothing_and_is_summarized(project, kernel):
    script = """
        import os, shutil, signal
        shutil.rmtree("logs")
        os.mkdir("out")
        open("brief", "w").close()
        os.remove("brief")
        open("shortcut/kept.txt", "a").close()
        open("last.pt", "wb", buffering=0).write(b"half a checkpoint")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    summary = project.dry_run(script, kernel=kernel, exit_code=-signal.SIGKILL)
    expected = ("outside/kept.txt", "project/last.pt", "project/logs", "project/out")
    assert summary.held_back == tuple(str(project.root / name) for name in expected)


@each_level
def test_only_writable_folders_change(project, kernel):
    project.write(
        "train.py",
        """
        import os, shutil
        shutil.rmtree("data")
        os.mkdir("data")
        open("download", "w").write("downloaded")
        os.rename("download", "data/set")
        os.rename("notes.txt", "data/notes.txt")
        os.symlink("../last.pt", "data/link")
        open("data/link", "w").write("through a link")
        open("made/file", "w").close()
        assert sorted(os.listdir("data")) == ["link", "notes.txt", "set"]
        """,
    )
    data, made = project.folder / "data", project.folder / "made"
    project.launch([sys.executable, "train.py"], kernel=kernel, writable=[data, made])
    assert {path.name: path.read_text() for path in [*data.iterdir(), *made.iterdir()]} == {
        "set": "downloaded",
        "notes.txt": "real notes.txt",
        "link": "real last.pt",
        "file": "",
    }
    assert (project.folder / "notes.txt").exists()


def test_commands_outside_the_overlay_are_named(project):
    script = """
        import os, subprocess, sys
        assert os.environ["WANDB_MODE"] == "disabled"
        os.system("echo one")
        subprocess.run(["echo", "two words"])
        subprocess.run([sys.executable, "-c", "pass"])
        subprocess.run([sys.executable, "-IB", "-c", "pass"])
    """
    summary = project.dry_run(script, kernel=BARE)
    assert [ran.line for ran in summary.commands] == ["echo one", "echo 'two words'", f"{sys.executable} -IB -c pass"]
    assert [ran.refused for ran in summary.commands] == [False, False, True]


def test_landlock_stops_shell_commands(project):
    assert project.dry_run(
        """
        import os
        assert os.system('rm last.pt')
        """,
        kernel="landlock-seccomp",
    ).config.landlock


def test_landlock_binds_launchers_that_skip_our_python_code(project):
    before = project.snapshot()
    project.launch(["sh", "-c", "echo x > last.pt; mv logs gone; rm log.txt"], exit_code=1)
    project.launch([sys.executable, "-I", "-c", "import os; os.truncate('last.pt', 0)"], exit_code=1)
    assert "PermissionError" in project.result.stderr
    assert project.snapshot() == before


@pytest.mark.parametrize("version", [1, 2])
def test_an_early_landlock_stops_all_but_truncation(project, monkeypatch, version):
    """The kernel behaves as an early one does when it is asked only for the rights that those know."""
    launcher = protection.command([])
    launcher[-1] = launcher[-1].replace(
        "main(", f"import {landlock.__name__} as landlock; landlock.version = lambda: {version}; main("
    )
    monkeypatch.setattr(protection, "command", lambda argv: [*launcher, *argv])
    with closing(sqlite3.connect(project.folder / "runs.db")) as database:
        database.executescript("create table runs (x); insert into runs values (1)")
    summary = project.dry_run(
        """
            import os
            assert os.system('rm last.pt') and os.system('echo > log.txt')
        """,
        kernel="landlock-seccomp",
    )
    assert summary.config.landlock == version
    assert "lets a native program truncate a file" in remarks.level(summary)
    # Version 1 forbids every move between folders, even inside the scratch folder.
    project.dry_run(FILE_OPERATIONS.replace('put("twin", "#", "a"), ', ""))
    plain = subprocess.run([sys.executable, "-B", "train.py"], cwd=project.folder, capture_output=True, text=True)
    assert printed_by(project) == plain.stdout.splitlines()


def test_a_missing_launcher_is_reported(project):
    project.launch(["./missing"], exit_code=127)
    assert project.result.stderr == "graphcheck: cannot run ./missing: No such file or directory\n"


def test_install_does_nothing_unprepared():
    stat = os.stat
    setup.install()
    assert os.stat is stat


@pytest.mark.parametrize("kernel", ["landlock", "mount+landlock"])
def test_torch_reads_back_what_it_wrote(project, kernel):
    script = """
        import multiprocessing, os, torch, torch.distributed as dist

        class Cached(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                torch.save(index, f"data/{index}.pt")
                return index

        def rank(index):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=index, world_size=2)
            with open("log.txt", "a") as log:
                log.write("+")
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            weights = torch.arange(4.0)
            for name in "last.pt", "modèle.pt":
                torch.save(weights, name)
                assert torch.load(name).equal(weights) and torch.load(name, mmap=True).equal(weights)
            if hasattr(torch.jit, "script"):
                torch.jit.script(torch.nn.ReLU()).save("notes.txt")
                assert torch.jit.load("notes.txt")(-weights).sum() == 0
            torch.from_file("data/a.txt", shared=True, size=4, dtype=torch.uint8).fill_(ord("x"))
            assert open("data/a.txt").read().startswith("xxxx")

            list(torch.utils.data.DataLoader(Cached(), num_workers=1, multiprocessing_context="fork"))
            assert torch.load("data/1.pt") == 1

            other = multiprocessing.get_context("spawn").Process(target=rank, args=(1,), daemon=True)
            other.start()
            rank(0)
            other.join()
            assert open("log.txt").read() == "real log.txt++"
    """
    assert str(project.folder / "last.pt") in project.dry_run(script, kernel=kernel).held_back


@pytest.mark.parametrize("kernel", [BARE, "landlock"])
@pytest.mark.parametrize("folder", ["tmp", "t" * 100], ids=["short", "long"])
def test_processes_find_each_others_sockets_in_a_temporary_folder_that_the_script_chose(project, kernel, folder):
    """A data loader would wait for ever otherwise."""
    script = f"""
        import os, tempfile
        from multiprocessing.connection import Client, Listener
        os.mkdir("{folder}")
        tempfile.tempdir = os.path.abspath("{folder}")
        with Listener() as listener, Client(listener.address) as client:
            client.send("batch")
            assert listener.accept().recv() == "batch"
    """
    project.dry_run(script, kernel=kernel)
    assert not (project.folder / folder).exists()


@each_level
def test_array_libraries_read_back_what_they_wrote(project, kernel):
    require("h5py", "PIL", "safetensors", "tokenizers")
    script = """
        import h5py, numpy as np, safetensors.numpy, tokenizers
        from PIL import Image

        values = np.arange(4, dtype=np.uint8)
        np.save("values.npy", values)
        np.load("values.npy", mmap_mode="r+")[0] = 9
        assert np.load("values.npy")[0] == 9
        np.memmap("notes.txt", mode="r+")[:4] = values
        assert (np.fromfile("notes.txt", np.uint8, 4) == values).all()
        Image.fromarray(values.reshape(2, 2)).save("data/sample.png")
        assert Image.open("data/sample.png").size == (2, 2)

        safetensors.numpy.save_file({"x": values}, "last.pt")
        with safetensors.safe_open("last.pt", "np") as file:
            assert isinstance(file, safetensors.safe_open) and (file.get_tensor("x") == values).all()
        for mode in "w", "a":
            with h5py.File("log.txt", mode) as file:
                file[mode] = values
        assert list(h5py.File("log.txt")) == ["a", "w"]
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).save("tokenizer.json")
        assert tokenizers.Tokenizer.from_file("tokenizer.json").get_vocab() == {"a": 0}
    """
    assert len(project.dry_run(script, kernel=kernel).held_back) == 6


def test_frameworks_save_rotate_and_resume(project):
    require("accelerate", "lightning", "tensorboard", "transformers")
    script = """
        import glob, os, lightning, torch, transformers

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def forward(self, x):
                return {"loss": self.layer(x).sum()}

            def training_step(self, batch):
                return self(**batch)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        data = [{"x": torch.ones(2)}] * 2
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir="logs")
        trainer.fit(model := Model(), torch.utils.data.DataLoader(data))
        [checkpoint] = glob.glob("logs/**/*.ckpt", recursive=True)
        assert Model.load_from_checkpoint(checkpoint).layer.weight.equal(model.layer.weight)
        [events] = glob.glob("logs/**/events.*", recursive=True)
        assert os.path.getsize(events)

        for steps, resume in (3, None), (4, True):
            options = transformers.TrainingArguments("out", max_steps=steps, save_steps=1, save_total_limit=1)
            transformers.Trainer(Model(), options, train_dataset=data).train(resume_from_checkpoint=resume)
            assert os.listdir("out") == [f"checkpoint-{steps}"]

        @torch.compile(backend="eager")
        def logged(x):
            with open("log.txt", "w") as log:
                log.write("compiled")
            return x + os.path.exists("out")

        assert logged(torch.ones(1)) == 2 and open("log.txt").read() == "compiled"
    """
    assert str(project.folder / "out/checkpoint-4/model.safetensors") in project.dry_run(script).held_back
