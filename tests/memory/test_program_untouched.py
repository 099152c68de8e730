"""An estimate runs on a copy, so nothing that the step reaches is changed."""

import csv
import gc
import gzip
import io
import itertools
import logging.handlers
import multiprocessing
import os
import queue
import random
import shutil
import signal
import sys
import tempfile
import threading
import warnings
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator, contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

import ckconf
from ckconf.memory.draws import random_state_kept
from ckconf.memory.state import Holdings
from ckconf.memory.tracing.trace import cycle_collector_off
from ckconf.supervision.isolation import isolated
from tests.memory.truth import allocator_peak, levels

GENERATOR, HISTORY, CALLS, MODEL = np.random.default_rng(0), [], 0, None


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(3))
    )


def step_of(loss=lambda model, x: model(x).square().mean(), rows=32, **options):
    return ckconf.Step(torch.randn(rows, 64), loss, **options)


def weights_of(model):
    return [(id(each), each.data_ptr(), each.tolist()) for each in model.parameters()]


class Noisy(nn.Linear):
    made = 0

    def forward(self, x):
        global CALLS
        CALLS += 1
        Noisy.made += 1
        HISTORY.append(x)
        return super().forward(x) * GENERATOR.random()


def test_globals_and_class_attributes_stay_as_they_were():
    state = GENERATOR.bit_generator.state
    ckconf.estimate(Noisy(64, 64), step_of())
    assert (CALLS, HISTORY, Noisy.made, GENERATOR.bit_generator.state) == (0, [], 0, state)


def test_closures_and_distant_objects_stay_as_they_were():
    calls, counter, seen, table = 0, itertools.count(), [], np.zeros(2)
    note, draw = seen.append, random.Random(0).random
    far = SimpleNamespace(
        a=SimpleNamespace(b=SimpleNamespace(c={"sum": torch.zeros(())})), lock=threading.Lock()
    )

    def loss(model, x, defaults=[]):  # noqa: B006
        nonlocal calls
        calls += 1
        note(next(counter))
        defaults.append(1)
        table[0] = draw()
        with far.lock:
            far.a.b.c["sum"] += 1
            far.a.b.c["last"] = x
        return model(x).sum()

    ckconf.estimate(network(), step_of(loss))
    assert (calls, next(counter), seen, table[0], loss.__defaults__) == (0, 0, [], 0, ([],))
    assert draw() == random.Random(0).random()
    assert far.a.b.c == {"sum": 0} and far.a.b.c["sum"]._version == 0


LOCAL, VARIABLE = threading.local(), ContextVar("calls", default=0)


def warmed_up(x, tables={}):  # noqa: B006
    warmed_up.calls += 1
    return x * tables.setdefault(x.shape, torch.ones(64))


class Reversal(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Reversal.calls += 1
        Reversal.latest = x
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Counting(nn.Linear):
    def forward(self, x, calls=[0]):  # noqa: B006
        from tests.memory.truth import SEEN

        SEEN.append(x)
        calls[0] += 1
        LOCAL.outputs.append(x)
        LOCAL.latest = x
        VARIABLE.set(VARIABLE.get() + 1)
        return Reversal.apply(super().forward(warmed_up(x)))


def test_the_state_of_functions_threads_and_contexts_stays_as_it_was(monkeypatch):
    warmed_up.calls, LOCAL.outputs = 0, []
    monkeypatch.setattr("tests.memory.truth.SEEN", seen := [], raising=False)
    ckconf.estimate(Counting(64, 64), step_of())
    assert (vars(warmed_up), warmed_up.__defaults__) == ({"calls": 0}, ({},))
    assert Counting.forward.__defaults__ == ([0],)
    assert (vars(LOCAL), VARIABLE.get(), seen) == ({"outputs": []}, 0, [])
    assert Reversal.calls == 0 and not hasattr(Reversal, "latest")


def test_writers_and_buffers_get_no_row(tmp_path):
    text = io.StringIO()
    with open(tmp_path / "log.csv", "w") as file:
        rows, records = csv.writer(file), csv.DictWriter(file, ["loss"])

        def loss(model, x):
            value = model(x).sum()
            rows.writerow([value.item()])
            records.writerow({"loss": value.item()})
            print(value.item(), file=text)
            return value

        ckconf.estimate(network(), step_of(loss))
    assert (tmp_path / "log.csv").read_text() == text.getvalue() == ""


class Singleton(type):
    instances = {}  # noqa: RUF012

    def __call__(cls):
        return cls.instances.setdefault(cls, super().__call__())


class Progress(metaclass=Singleton):
    steps = 0


class Warmup(ContextDecorator):
    steps = 0
    level = property(lambda self: 0, lambda self, value: HISTORY.append(value))


def test_singletons_standard_bases_modules_setters_and_containers_of_objects_stay_as_they_were():
    model, progress, warmup, cells = network(), Progress(), Warmup(), np.array([[{}, []], [[], []]], object)
    model.settings = type(sys)("the_users_settings")
    model.settings.steps, by_model = 0, weakref.WeakKeyDictionary({model: []})

    def loss(model, x):
        for each in Progress(), warmup, model.settings:
            each.steps += 1
        warmup.level = 1
        by_model[model].append(1)
        cells[0, 1].append(1)
        return model(x).sum()

    ckconf.estimate(model, step_of(loss))
    assert (progress.steps, warmup.steps, model.settings.steps, HISTORY, by_model[model]) == (0, 0, 0, [], [])
    assert cells.tolist() == [[{}, []], [[], []]]


def test_archives_logs_and_the_environment_stay_as_they_were(tmp_path, monkeypatch):
    monkeypatch.setenv("A_STAGE", "first")
    logger, before = logging.Logger("training"), dict(os.environ)
    with (
        gzip.open(tmp_path / "rows.gz", "wb") as rows,
        zipfile.ZipFile(tmp_path / "all.zip", "w") as archive,
    ):
        logger.addHandler(handler := logging.handlers.RotatingFileHandler(tmp_path / "log", delay=True))

        def loss(model, x):
            rows.write(b"row")
            archive.writestr("sample", "text")
            logger.warning("traced")
            os.environ["A_NEW_STAGE"] = os.environ.pop("A_STAGE")
            assert os.environ["A_NEW_STAGE"] == "first"
            return model(x).sum()

        ckconf.estimate(network(), step_of(loss))
        logger.warning("real")
        handler.close()
        assert (rows.tell(), archive.namelist(), (tmp_path / "log").read_text()) == (0, [], "real\n")
    assert {name: os.environ.get(name) for name in [*before, "A_NEW_STAGE"]} == before | {"A_NEW_STAGE": None}


def test_a_counter_and_a_cache_around_an_estimate_see_nothing_of_it():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    with FlopCounterMode(display=False) as counter, nn.utils.parametrize.cached():
        weight = model.weight
        ckconf.estimate(model, step_of())
        assert model.weight is weight and list(nn.utils.parametrize._cache.values()) == [weight]
    assert counter.get_total_flops() == 0


class Trainer:
    def __init__(self, model):
        self.model = model

    def loss(self, _, x):
        return self.model(x).square().mean()


ROUTES = {
    "closure": lambda model: lambda _, x: model(x).square().mean(),
    "global": lambda model: lambda _, x: MODEL(x).square().mean(),
    "method": lambda model: Trainer(model).loss,
    "partial": lambda model: partial(lambda own, _, x: own(x).square().mean(), model),
    "weak reference": lambda model: partial(lambda own, _, x: own()(x).square().mean(), weakref.ref(model)),
    "weak proxy": lambda model: Trainer(weakref.proxy(model)).loss,
    "table by id": lambda model: partial(lambda by, m, x: by[id(m)](x).square().mean(), {id(model): model}),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_loss_may_reach_the_model_by_any_route(route, monkeypatch):
    model = network()
    monkeypatch.setitem(globals(), "MODEL", model)
    step = step_of(route(model), optimizer=torch.optim.AdamW)
    truth = allocator_peak(model, step_of(optimizer=torch.optim.AdamW))
    assert ckconf.estimate(model, step).peak_bytes == pytest.approx(truth, rel=0.01)
    assert MODEL is model


def test_a_hook_that_moves_weights_moves_the_copies():
    model = network()
    for block in model:
        weights = list(block.parameters())

        def move(*_, weights=weights):
            for weight in weights:
                weight.data = weight.data.clone()

        block.register_forward_pre_hook(move)
    before = weights_of(model)
    ckconf.estimate(model, step_of(), "full")
    assert weights_of(model) == before


WRITES = {
    "data": lambda weight, x: setattr(weight, "data", x.new_empty(weight.shape)),
    "grad": lambda weight, x: setattr(weight, "grad", None),
    "set_": lambda weight, x: weight.set_(x),
    "storage": lambda weight, x: weight.untyped_storage().resize_(0),
    "swap": lambda weight, x: torch.utils.swap_tensors(weight, x.new_empty(weight.shape)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_weight_that_is_reached_past_the_copy_cannot_be_overwritten(write):
    model = network()
    hidden = cache(lambda: model[0][0].weight)
    hidden()

    def loss(model, x):
        with torch.no_grad():
            write(hidden(), x)

    before = weights_of(model)
    with pytest.raises(ckconf.CkconfError, match="real tensor"):
        ckconf.estimate(model, step_of(loss))
    assert weights_of(model) == before


def test_the_real_model_is_never_called_and_another_real_one_is_put_back():
    model, other = network(), nn.utils.spectral_norm(nn.Linear(64, 64))
    hidden, weight = cache([model, other].__getitem__), other.weight
    ckconf.estimate(model, step_of(lambda model, x: hidden(1)(model(x)).sum()))
    assert other.weight is weight and other.weight_orig.grad is None
    with pytest.raises(ckconf.CkconfError, match="calls the real model"):
        ckconf.estimate(model, step_of(lambda _, x: hidden(0)(x).sum()))


def test_an_iterator_loses_no_item():
    extra = (torch.full((64,), float(number)) for number in range(3))
    with pytest.raises(ckconf.CkconfError, match="iterator"):
        ckconf.estimate(network(), step_of(lambda model, x: model(x + next(extra)).sum()))
    assert next(extra)[0] == 0


@pytest.mark.parametrize("has_stepped", [False, True])
def test_optimizers_that_step_in_gradient_hooks_are_counted_and_left_alone(has_stepped):
    model, step = network(), step_of(rows=2)
    optimizers = {each: torch.optim.AdamW([each]) for each in model.parameters()}

    def step_at_once(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    def train():
        step.loss(model, step.batch).backward()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step_at_once)
    if has_stepped:
        train()
    found = ckconf.estimate(model, step)
    steps = {float(state["step"]) for each in optimizers.values() for state in each.state.values()}
    assert steps == ({1} if has_stepped else set())
    train()
    held = 3 * sum(each.nbytes for each in model.parameters())
    assert found.peak_bytes == pytest.approx(held + max(levels(train)), rel=0.01)


def test_an_optimizer_that_the_model_refers_to_is_counted_once():
    model, step = network(), step_of(optimizer=torch.optim.AdamW)
    expected = ckconf.estimate(model, step).peak_bytes
    model.optimizer = torch.optim.AdamW(model.parameters())
    step.loss(model, step.batch).backward()
    model.optimizer.step()
    assert ckconf.estimate(model, step).peak_bytes == expected


def test_weights_that_accelerate_offloads_count_only_while_they_are_in():
    accelerate = pytest.importorskip("accelerate")
    frozen = accelerate.cpu_offload(network().requires_grad_(False), torch.device("cpu"))
    model, step = nn.Sequential(nn.Linear(64, 64), frozen), step_of(rows=2048)
    truth = ckconf.measure(model, step).peak_bytes
    assert ckconf.estimate(model, step).peak_bytes == pytest.approx(truth, rel=0.02)
    assert all(each.is_meta for each in frozen.parameters())


DRAWS = {
    "python": (lambda: random.random(), random.seed),
    "numpy": (lambda: np.random.rand(), np.random.seed),
    "torch": (lambda: torch.rand(2).sum().item(), torch.manual_seed),
}


@contextmanager
def loader_of(draw):
    """Gives a function that returns once a thread, which was running already, has drawn."""
    requests = queue.Queue()

    def work():
        while requests.get():
            draw()
            requests.task_done()

    threading.Thread(target=work).start()
    try:
        yield lambda: (requests.put(True), requests.join())
    finally:
        requests.put(False)


@pytest.mark.parametrize("drawer", ["loader", "loss", "pool"])
@pytest.mark.parametrize("source", DRAWS)
def test_a_loaders_thread_does_not_draw_its_samples_again(source, drawer):
    (draw, seed), model = DRAWS[source], network()
    with loader_of(draw) as load, ThreadPoolExecutor(1) as pool:
        ways = {"loader": load, "loss": lambda: (seed(1), draw()), "pool": lambda: pool.submit(draw).result()}

        def loss(model, x):
            ways[drawer]()
            return model(x).sum()

        step = step_of(loss)
        seed(0)
        expected = [draw(), draw()]
        seed(0)
        ckconf.estimate(model, step)
        assert draw() == expected[drawer == "loader"]


@pytest.mark.parametrize("drawer", ["loader", "loss"])
@pytest.mark.parametrize("source", [random, np.random])
def test_a_draw_by_an_imported_name_is_given_back_unless_a_loader_made_it(source, drawer, monkeypatch):
    library = type(sys)("a_library")
    library.draw = source.random
    monkeypatch.setitem(sys.modules, library.__name__, library)
    with loader_of(lambda: library.draw()) as load:
        source.seed(0)
        expected = [library.draw(), library.draw()]
        source.seed(0)
        with random_state_kept(Holdings(), is_traced=True):
            load() if drawer == "loader" else library.draw()
    assert library.draw() == expected[drawer == "loader"]


CURSOR, OPTIONS, ROWS = 0, SimpleNamespace(scale=2), torch.arange(64.0)


class Sampling(nn.Linear):
    served = 0

    def sample(self, own=random.Random(0)):  # noqa: B008
        global CURSOR
        CURSOR += 1
        Sampling.served += 1
        return CURSOR, Sampling.served, GENERATOR.random(), own.random(), OPTIONS.scale * ROWS[3].item()


@pytest.fixture
def sampling(monkeypatch):
    """Gives a function that starts `Sampling`'s variables afresh."""

    def reset():
        monkeypatch.setitem(globals(), "CURSOR", 0)
        monkeypatch.setitem(globals(), "GENERATOR", np.random.default_rng(0))
        monkeypatch.setattr(Sampling, "served", 0)
        monkeypatch.setattr(Sampling.sample, "__defaults__", (random.Random(0),))

    reset()
    return reset


@pytest.mark.filterwarnings("error::ckconf.CkconfWarning")
def test_a_loaders_thread_keeps_the_variables_that_the_step_only_reads_or_never_uses(sampling):
    model, drawn, tracing = Sampling(64, 64), queue.SimpleQueue(), sys.gettrace()
    expected = [model.sample() for _ in range(3)]
    sampling()
    with loader_of(lambda: drawn.put(model.sample())) as load:

        def loss(model, x):
            scaled = model(x + ROWS) * OPTIONS.scale * CURSOR
            load()
            return scaled.sum()

        load()
        ckconf.estimate(model, step_of(loss))
        load()
    assert [drawn.get() for _ in range(drawn.qsize())] == expected
    assert sys.gettrace() is tracing


@pytest.mark.parametrize("in_pool", [False, True])
def test_a_variable_that_both_the_step_and_a_thread_change_is_put_back_and_named(sampling, in_pool):
    model = Sampling(64, 64)
    with loader_of(model.sample), ThreadPoolExecutor(1) as pool:

        def loss(model, x):
            pool.submit(model.sample).result() if in_pool else model.sample()
            return model(x).sum()

        with pytest.warns(ckconf.CkconfWarning, match="another thread") as caught:
            ckconf.estimate(model, step_of(loss))
    assert {str(each.message).split("`")[1] for each in caught} == {"CURSOR", "served", "GENERATOR", "sample"}
    assert (CURSOR, Sampling.served, GENERATOR.random()) == (0, 0, np.random.default_rng(0).random())


@cache
def table(rows, *, scale):
    return torch.randn(rows, 64) * scale


class Tabled(nn.Linear):
    @staticmethod
    @lru_cache
    def shift(rows):
        return torch.arange(rows)[:, None]

    def forward(self, x):
        return super().forward(x + table(len(x), scale=2) + self.shift(len(x)))


def test_a_cached_function_keeps_what_it_had_and_gets_no_shape_tensor():
    model, known = Tabled(64, 64), table(8, scale=2)
    for rows in 8, 16:
        ckconf.estimate(model, step_of(rows=rows))
    assert table(8, scale=2) is known and table.cache_info().currsize == 1
    assert type(model(torch.ones(16, 64))) is torch.Tensor and type(Tabled.shift(16)) is torch.Tensor


def test_a_cached_function_is_not_run_for_what_it_has():
    @lru_cache(4, typed=True)
    def load(name, *, size):
        assert not loads
        loads.append(name)
        return torch.ones(size)

    loads = []
    load("mean", size=64)
    ckconf.estimate(network(), step_of(lambda model, x: model(x - load("mean", size=64)).sum()))
    assert load.cache_info().misses == 1


def test_measure_puts_back_all_that_the_step_reaches():
    model, noise, critic, calls = Noisy(64, 64), torch.Generator().manual_seed(0), nn.BatchNorm1d(64), 0
    optimizers = {each: torch.optim.AdamW([each]) for each in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda each: optimizers[each].step())

    def loss(model, x):
        nonlocal calls
        calls += 1
        return critic(model(x + torch.randn(x.shape, generator=noise))).square().mean()

    def state():
        counts = calls, CALLS, Noisy.made, len(HISTORY), [len(each.state) for each in optimizers.values()]
        return counts, noise.get_state().tolist(), GENERATOR.bit_generator.state, critic.running_mean.tolist()

    before = state()
    ckconf.measure(model, step_of(loss))
    assert state() == before


def test_measure_does_not_write_to_a_data_set_that_is_mapped_for_reading(tmp_path):
    np.save(tmp_path / "means.npy", np.full(64, np.nan, np.float32))
    with warnings.catch_warnings(action="ignore"):
        means = torch.from_numpy(np.load(tmp_path / "means.npy", mmap_mode="r"))
    assert ckconf.measure(network(), step_of(lambda model, x: model(x - means).sum())).peak_bytes


def test_data_sets_samplers_and_the_records_of_a_long_list_are_untouched():
    class Rows(torch.utils.data.Dataset):
        reads = 0

        def __getitem__(self, place):
            self.reads += 1
            return records[place]

    class Turns(torch.utils.data.Sampler):
        turn = 0

    records = [{"seen": [], "weight": torch.ones(())} for _ in range(2000)]
    rows, turns = torch.utils.data.Subset(Rows(), [5]), Turns()

    def loss(model, batch):
        turns.turn += 1
        for record in (rows[0], records[-1], *records[7:9], next(iter(records)), records.pop(1500)):
            record["seen"].append(1)
            record["weight"].add_(1)
        assert records[5]["seen"]
        return model(batch).sum()

    ckconf.estimate(nn.Linear(4, 4), ckconf.Step(torch.ones(4), loss))
    assert (rows.dataset.reads, turns.turn) == (0, 0)
    assert records == [{"seen": [], "weight": 1}] * 2000


@pytest.mark.parametrize("trace", [ckconf.estimate, partial(ckconf.plan, budget="90%")])
def test_a_finished_trace_holds_no_batch(trace):
    model, step = network(), step_of(lambda model, x: model(x).sum() * x.max().item(), rows=4096)
    model.itself = [model]
    storage = weakref.ref(step.batch.untyped_storage())
    with cycle_collector_off():
        trace(model, step)
        del step
        assert storage() is None


def save_safetensors(model, file):
    pytest.importorskip("safetensors.torch").save_file({"weight": torch.ones(2)}, file)


def save_in_a_thread(model, file):
    threading.Thread(target=torch.save, args=(model.state_dict(), file)).start()


FILE_CHANGES = {
    "save": lambda model, file: torch.save(model.state_dict(), file),
    "safetensors": save_safetensors,
    "thread": save_in_a_thread,
    "pool": lambda model, file: ThreadPoolExecutor(1).submit(file.write_text, "new"),
    "numpy": lambda model, file: np.save(file, np.ones(2)),
    "replace": lambda model, file: ((new := file.with_name("new")).write_text("new"), new.replace(file)),
    "imported by name": lambda model, file, remove=os.remove: remove(file),
    "folders": lambda model, file: (shutil.rmtree(file.parent), os.makedirs(file.parent / "a" / "b")),
}


@pytest.mark.parametrize("change", FILE_CHANGES.values(), ids=FILE_CHANGES)
def test_an_estimate_changes_no_file(change, tmp_path):
    (file := tmp_path / "best").write_text("good")
    with file.open("a") as log:

        def loss(model, x):
            print("a row", file=log, flush=True)
            change(model, file)
            assert file.read_text() == "good"
            return model(x).sum()

        ckconf.estimate(network(), step_of(loss))
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(file, "good")]


def test_a_module_that_a_step_imports_may_write(tmp_path, monkeypatch):
    (tmp_path / "writes_a_cache.py").write_text("import os\nos.mkdir(__file__ + '.cache')")
    monkeypatch.syspath_prepend(tmp_path)
    ckconf.estimate(network(), step_of(lambda model, x: __import__("writes_a_cache") and model(x).sum()))
    assert (tmp_path / "writes_a_cache.py.cache").is_dir()


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_torchs_settings_are_put_back(trial):
    def settings():
        precision = torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision
        return precision, torch.backends.cudnn.benchmark, (torch.tensor(1e-40) * 1).item()

    def loss(model, x):
        torch.set_float32_matmul_precision("high")
        torch.set_flush_denormal(True)
        torch.backends.cudnn.benchmark = True
        return model(x).sum()

    before = settings()
    trial(network(), step_of(loss))
    assert settings() == before


def test_an_exit_on_an_assumed_value_ends_only_the_estimate_but_a_signal_ends_the_program():
    with pytest.raises(ckconf.CkconfError, match="diverged"):
        ckconf.estimate(network(), step_of(lambda model, x: model(x).sum().item() and sys.exit("diverged")))
    step = step_of(lambda model, x: model(x).sum().item() and signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            ckconf.estimate(network(), step)
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_frames_and_series_stay_as_they_were(trial):
    pandas = pytest.importorskip("pandas")
    frame, series = pandas.DataFrame({"seen": [0, 0]}), pandas.Series([0, 0])

    def loss(model, x):
        frame.loc[0, "seen"] += 1
        frame.loc[len(frame)] = [1]
        series[0] += 1
        return model(x).sum()

    trial(network(), step_of(loss))
    assert frame.seen.tolist() == series.tolist() == [0, 0]


def test_shared_values_seeds_large_arrays_and_objects_with_finalizers_stay_as_they_were():
    class Closing:
        level = 0

        def __del__(self):
            os.environ["CLOSED_BY_A_COPY"] = "1"

    count, seeds, closing = multiprocessing.Value("i", 0), np.random.SeedSequence(0), Closing()
    large = np.zeros(3_000_000)

    def loss(model, x):
        with count.get_lock():
            count.value += 1
        closing.level += len(seeds.spawn(1))
        return model(x).sum() * float((large[:2] + 1).sum())

    ckconf.estimate(network(), step_of(loss))
    with pytest.raises(ckconf.CkconfError, match="too large to copy"):
        ckconf.estimate(network(), step_of(lambda model, x: np.add.at(large, [0], 1)))
    gc.collect()
    assert (count.value, seeds.n_children_spawned, closing.level, large[0]) == (0, 0, 0, 0)
    assert "CLOSED_BY_A_COPY" not in os.environ
    del Closing.__del__


def test_measure_puts_back_what_trains_its_hooks_and_large_data():
    model, large, long, turns = network(), np.zeros(200_000), list(range(200_000)), iter([1.0] * 9)
    weight = model[1][0].weight
    weight.register_hook(lambda gradient: gradient * 2)

    def gradient():
        return torch.autograd.grad(weight.sum() + model[1][0].bias.sum(), [weight, model[1][0].bias])

    def loss(model, x):
        model[0].requires_grad_(False)
        for each in model[1][0].parameters():
            each.register_hook(torch.zeros_like)
        large[0] += long.pop()
        return model(x).sum() * next(turns)

    ckconf.measure(model, step_of(loss))
    assert all(each.requires_grad for each in model.parameters())
    assert [each.mean() for each in gradient()] == [2, 1]
    assert (large[0], len(long), len(list(turns))) == (0, 200_000, 9)


@pytest.mark.parametrize("trial", [ckconf.estimate, ckconf.measure])
def test_the_state_of_global_hooks_stays_as_it_was(trial):
    model, seen = network(), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(model.parameters(), lr=1.0), 0.5)

    def once(module, args, output):
        seen.append(module)
        handle.remove()

    with (
        nn.modules.module.register_module_forward_hook(once) as handle,
        register_optimizer_step_post_hook(lambda *_: scheduler.step()),
        warnings.catch_warnings(action="ignore"),
    ):
        trial(model, step_of(optimizer=torch.optim.AdamW))
        assert (seen, scheduler.get_last_lr()) == ([], [1.0])
        model(torch.ones(64))
    assert seen == [model[0][0]]


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue, multiprocessing.Queue])
def test_a_step_takes_only_from_a_queue_of_its_own(kind):
    (scales := kind()).put(2.0)
    take = scales.get
    for loss in lambda m, x: m(x).sum() * scales.get_nowait(), lambda m, x: m(x).sum() * take(timeout=5):
        with pytest.raises(ckconf.CkconfError, match="takes from a queue"):
            ckconf.estimate(network(), step_of(loss))
    assert scales.get(timeout=5) == 2.0

    def with_its_own(model, x):
        (own := queue.Queue()).put(x)
        return model(own.get()).sum()

    ckconf.estimate(network(), step_of(with_its_own))


@pytest.mark.parametrize("by_library", [False, True])
def test_logging_that_the_step_sets_up_works_in_the_real_steps(tmp_path, capsys, by_library):
    logger, model = logging.Logger("training"), network()

    def set_up(logger, path):
        path.parent.mkdir()
        logger.addHandler(logging.FileHandler(path, "w"))
        logger.addHandler(logging.StreamHandler())

    if by_library:
        set_up = type(set_up)(set_up.__code__, {"__name__": "numpy.logs", "logging": logging})

    def loss(model, x):
        if not (logger.handlers if by_library else model.is_set_up):
            set_up(logger, tmp_path / "logs" / "log")
            model.is_set_up = True
        logger.warning("step")
        return model(x).sum()

    model.is_set_up = False
    with isolated(torch.device("cpu")):
        ckconf.estimate(model, step_of(loss))
    assert not list(tmp_path.iterdir())
    loss(model, torch.ones(64))
    logger.handlers[0].close()
    assert (tmp_path / "logs" / "log").read_text() == capsys.readouterr().err == "step\n"


def test_default_arguments_that_another_thread_can_reach_stay_as_they_were():
    class Layer(nn.Linear):
        def forward(self, x, calls=[0]):  # noqa: B006
            calls[0] += 1
            return super().forward(warmed_up(x))

    warmed_up.calls = 0
    model, done = Layer(64, 64), threading.Event()
    (thread := threading.Thread(target=lambda held: done.wait(), args=[model])).start()
    try:
        with warnings.catch_warnings(action="ignore", category=ckconf.CkconfWarning):
            ckconf.estimate(model, step_of())
    finally:
        done.set()
        thread.join()
    assert (Layer.forward.__defaults__, warmed_up.__defaults__) == (([0],), ({},))


def test_an_atomic_write_and_a_log_that_can_be_read_leave_nothing(tmp_path):
    with open(tmp_path / "log", "a+") as log:

        def loss(model, x):
            with tempfile.NamedTemporaryFile("w", dir=tmp_path, delete=False) as file:
                file.write("state")
            os.replace(file.name, tmp_path / "state")
            log.write("step")
            return model(x).sum()

        ckconf.estimate(network(), step_of(loss))
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"log": ""}
