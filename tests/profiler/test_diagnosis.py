"""Diagnosis of constructed run records, in which the true saving is known."""

import pytest
from records import Process, diagnosed
from support import blamed

SOURCE = """
import gc, time, torch
torch.set_num_threads(threads)
torch.backends.cudnn.benchmark = True
table = torch.nn.Embedding(10**7, 8)
optimizer = torch.optim.Adam(parameters, foreach=False)
frame = prepare()
keras_model.compile(run_eagerly=True)
os.sched_setaffinity(0, {0})
loader = DataLoader(data, batch_size=2, num_workers=workers)
for batch in loader:
    sample = read(index)
    with torch.autocast("cpu"):
        loss = model(batch)
    loss.backward()
    optimizer.step()
    total = loss.item()
    losses.append(loss)
    x = x.to(device)
    time.sleep(pause)
    gc.collect()
    library.call()
    x = torch.tensor(rows)
    keras_model.predict(x)
    torch.save(state, path)
"""
MODEL = {
    "name": "Net",
    "device": "cpu",
    "parameters": 10**8,
    "dense_embedding": 0,
    "convolutions": True,
    "dtype": "float32",
    "shape": [64, 3],
}
STEPS = 100


def train(each_step=lambda process, step: None, host=0.01, gpu=0.0, model=(), loader=None, steps=STEPS, **facts):
    """`host` and `gpu` are the seconds that each of the two passes takes there."""
    process = Process(SOURCE, device=bool(gpu), **facts)
    process.site("backward", "loss.backward()")
    process.site("update", "optimizer.step()")
    process.site("model", "model(batch)", **MODEL | {"device": "cuda" if gpu else "cpu"} | dict(model))
    if loader is not None:
        made = process.stack("DataLoader(")
        settings = {"kind": "torch", "workers": 0, "batch_size": 2} | loader
        process.site("loader", "for batch", number=0, made=made, **settings)
    process.run("other", 0.1)
    for step in range(steps):
        each_step(process, step)
        process.run("forward", host, "model(batch)", "torch.nn.modules.linear:forward", queues=gpu)
        process.run("backward", host, "loss.backward()", "torch.autograd:backward", queues=gpu)
        process.run("optimizer", host / 10, "optimizer.step()", "torch.optim.adam:step")
        process.end_step()
    process.run("other", 0.001, syncs=True)
    return process


def fetching(seconds, cpu=1.0, beneath="torch.utils.data:fetch"):
    def each_step(process, step):
        process.run("input:0", seconds, "read(index)", beneath, cpu=cpu)
        spent = seconds * cpu * (step + 1)
        process.add("loader_totals", number=0, passes=1, batches=step + 1, cpu_s=spent, process_cpu_s=spent)

    return each_step


def with_workers(process, count, seconds, cpu=1.0, **facts):
    workers = [Process(SOURCE, pid=10 + number, **facts) for number in range(count)]
    process.add("workers", number=0, pids=[worker.pid for worker in workers])
    for worker in workers:
        worker.add("usage", at=0, queued_s=0)
        for _ in range(STEPS // count):
            worker.run("fetch", seconds, "time.sleep(" if cpu == 0 else "read(index)", cpu=cpu)
        worker.add("usage", at=worker.now, queued_s=worker.now / 1e6 * (1 - cpu) if cpu else 0)
    return process, *workers


def gpus(busy, used=0.9):
    return lambda at: {"gpus": [{"index": 0, "busy": busy, "used": used, "total": 1}]}


def only(report):
    [finding] = report["findings"]
    return finding["name"], finding["saving_s"], blamed(finding)[0]


def about(seconds, rel=0.15):
    return pytest.approx(seconds, rel=rel)


def test_a_healthy_run_has_no_findings(tmp_path):
    report = diagnosed(tmp_path, train(fetching(0.001), loader={}))
    assert (report["findings"], report["notes"], report["steps"]) == ([], [], STEPS)
    assert report["verdict"].startswith("The model limited this run")


def test_a_cost_that_a_slow_loader_hides_is_listed_after_it(tmp_path):
    def each_step(process, step):
        fetching(0.04, cpu=0)(process, step)
        process.run("other", 0.02, "time.sleep(")

    findings = diagnosed(tmp_path, *with_workers(train(each_step, loader={"workers": 1}), 1, 0.081))["findings"]
    assert findings[0]["cause"].startswith("Training waits for input")
    assert (findings[-1]["name"], findings[-1]["saving_s"]) == ("sleep", about(0.02 * STEPS))
    assert "only once the wait for input" in str(findings[-1]["evidence"])


def test_nothing_under_three_percent_is_a_finding(tmp_path):
    assert diagnosed(tmp_path, train(lambda process, _: process.run("other", 0.0005, "time.sleep(")))["findings"] == []


def test_a_starved_gpu_is_charged_only_for_its_idle_time(tmp_path):
    """The host needs 50 ms for a batch and 4 ms to launch; the GPU works for 20 ms of that."""
    report = diagnosed(tmp_path, train(fetching(0.05), host=0.002, gpu=0.01, loader={}), reading=gpus(0.37))
    assert only(report) == (
        "no-workers",
        about(STEPS * 0.034),
        "loader = DataLoader(data, batch_size=2, num_workers=workers)",
    )
    assert report["phases"]["input"] == about(5, 0.02)
    assert report["device_idle_s"]["input"] == about(3.4, 0.05)


def test_a_busy_gpu_hides_input_and_makes_syncs_harmless(tmp_path):
    def each_step(process, step):
        fetching(0.03)(process, step)
        process.run("other", 0.0001, "loss.item()", syncs=True)

    report = diagnosed(tmp_path, train(each_step, host=0.002, gpu=0.05, loader={}), reading=gpus(0.99))
    assert report["phases"]["other"] > 0.6 * report["wall_s"]
    assert report["findings"] == []
    assert report["verdict"].startswith("The model limited this run")


@pytest.mark.parametrize(("host", "gpu", "names"), [(0.01, 0.001, ["blocking-copies"]), (0.002, 0.08, [])])
def test_copies_count_only_while_the_gpu_waits_for_them(tmp_path, host, gpu, names):
    def each_step(process, step):
        process.run("other", 0.03, "x.to(device)")

    report = diagnosed(tmp_path, train(each_step, host=host, gpu=gpu), reading=gpus(0.9))
    assert [finding["name"] for finding in report["findings"]][:1] == names


def test_a_sync_that_lets_the_gpu_run_dry(tmp_path):
    def each_step(process, step):
        process.run("other", 0.0001, "loss.item()", syncs=True)
        fetching(0.002)(process, step)

    report = diagnosed(tmp_path, train(each_step, host=0.002, gpu=0.01, loader={}), reading=gpus(0.9))
    assert only(report) == ("device-syncs", about(STEPS * 0.002), "total = loss.item()")


@pytest.mark.parametrize(
    ("used", "environment", "name"),
    [(0.9, {}, "host-bound"), (0.1, {}, "small-batches"), (0.9, {"CUDA_LAUNCH_BLOCKING": "1"}, "launch-blocking")],
)
def test_a_host_bound_loop(tmp_path, used, environment, name):
    process = train(fetching(0.0001), host=0.01, gpu=0.002, loader={}, environment=environment)
    [finding] = diagnosed(tmp_path, process, reading=gpus(0.2, used))["findings"]
    assert finding["name"] == name
    assert 0.3 < finding["saving_s"] < STEPS * 0.017


def test_a_model_left_on_the_cpu(tmp_path):
    assert only(diagnosed(tmp_path, train(host=0.1), reading=gpus(0)))[0] == "unused-gpu"


def test_gpu_notes(tmp_path):
    def reading(at):
        return {"gpus": [{"index": n, "busy": 0.99 - n / 2, "used": at + 1, "total": 10} for n in range(2)]}

    report = diagnosed(
        tmp_path,
        train(lambda p, _: p.run("other", 0, syncs=True), host=0.001, gpu=0.02, cuda_capability=9),
        reading=reading,
    )
    assert {note["name"] for note in report["notes"]} == {
        "cudnn-benchmark-off",
        "tf32-off",
        "gpu-imbalance",
        "gpu-memory-growth",
    }


def test_work_hidden_by_workers_saves_nothing(tmp_path):
    assert (
        diagnosed(tmp_path, *with_workers(train(fetching(0.0001), loader={"workers": 4}), 4, 0.07, cpu=0))["findings"]
        == []
    )


def test_only_the_part_that_workers_do_not_hide_is_saved(tmp_path):
    processes = with_workers(train(fetching(0.029, cpu=0), loader={"workers": 2}), 2, 0.1, cpu=0)
    assert only(diagnosed(tmp_path, *processes))[1] == about(2.9)


def test_a_faster_step_helps_only_until_the_loader_is_the_limit(tmp_path):
    def each_step(process, step):
        fetching(0.0001)(process, step)
        process.run("other", 0.05, "time.sleep(")

    processes = with_workers(train(each_step, loader={"workers": 1}), 1, 0.05)
    assert only(diagnosed(tmp_path, *processes))[:2] == ("sleep", about(STEPS * 0.021))


@pytest.mark.parametrize(("cores", "cpu", "saving"), [(1, 1.0, None), (2, 1.0, 5.0), (16, 1.0, 8.0), (1, 0.0, 8.0)])
def test_workers_cannot_add_cores(tmp_path, cores, cpu, saving):
    """80 ms of loading and 21 ms of model in each step."""
    process = train(fetching(0.08, cpu, "PIL.Image:load"), loader={})
    first = diagnosed(tmp_path, process, cores=cores)["findings"][0]
    if saving is None:
        assert "More workers would not help" in first["evidence"][-1]
    else:
        assert (first["name"], first["saving_s"]) == ("no-workers", about(saving))


def test_workers_that_cost_more_than_they_save(tmp_path):
    processes = with_workers(train(fetching(0.02), loader={"workers": 2}), 2, 0.001)
    assert only(diagnosed(tmp_path, *processes))[:2] == ("needless-workers", about(1.9))


def test_pinned_workers(tmp_path):
    processes = with_workers(train(fetching(0.06, cpu=0), loader={"workers": 4}), 4, 0.32, cpu=0.25, affinity=1)
    assert only(diagnosed(tmp_path, *processes)) == ("pinned-workers", about(6), "os.sched_setaffinity(0, {0})")


def test_opencv_pools_in_workers(tmp_path):
    processes = with_workers(train(fetching(0.06, cpu=0), loader={"workers": 4}), 4, 0.32, cpu=0.5, opencv_threads=64)
    assert "opencv-threads" in [finding["name"] for finding in diagnosed(tmp_path, *processes, cores=2)["findings"]]


@pytest.mark.parametrize(
    ("beneath", "cpu", "name"),
    [
        ("pandas.core.indexing:_iLocIndexer.__getitem__", 1, "pandas-per-sample"),
        ("h5py._hl.files:File.__init__", 1, "file-per-sample"),
        ("numpy.lib._npyio_impl:load", 1, "file-per-sample"),
        ("h5py._hl.dataset:Dataset.__getitem__", 1, "hdf5-chunks"),
        ("datasets.arrow_dataset:Dataset.__getitem__ pandas.core.frame:x", 1, "datasets-formatting"),
        ("torchaudio.functional.functional:resample", 1, "audio-resampling"),
        ("transformers.tokenization_utils_base:Tokenizer.__call__", 1, "tokenising"),
        ("keras.src.legacy.preprocessing.image:Iterator.__getitem__", 1, "keras-augmentation"),
        ("PIL.ImageFile:ImageFile.load", 1, "image-preprocessing"),
        ("botocore.client:BaseClient._make_api_call", 1, "input-latency"),
        ("somelib:load", 1, "slow-sample"),
        ("somelib:load", 0.3, "slow-storage"),
    ],
)
def test_named_causes_in_the_input(tmp_path, beneath, cpu, name):
    report = diagnosed(tmp_path, train(fetching(0.05, cpu, beneath), loader={}), cores=1)
    assert only(report)[0] == name


@pytest.mark.parametrize(
    ("at", "beneath", "name"),
    [
        ("gc.collect()", "", "garbage-collection-call"),
        ("library.call()", "torch.cuda.memory:empty_cache", "empty-cache"),
        ("library.call()", "torch.utils.tensorboard.writer:SummaryWriter.add_histogram", "histograms"),
        ("library.call()", "tqdm.std:tqdm.refresh", "progress-bar"),
        ("library.call()", "matplotlib.pyplot:savefig", "plotting"),
        ("library.call()", "sklearn.metrics._ranking:roc_auc_score", "metric"),
        ("library.call()", "wandb.sdk.wandb_run:Run.log", "logging"),
        ("library.call()", "pandas.core.generic:NDFrame.to_csv", "file-writing"),
        ("library.call()", "pandas.core.reshape.concat:concat", "pandas"),
        ("library.call()", "requests.api:post", "network"),
        ("library.call()", "numpy.lib._npyio_impl:load", "file-reading"),
        ("x = torch.tensor(rows)", "", "tensor-from-list"),
        ("library.call()", "copy:deepcopy", "deep-copy"),
        ("library.call()", "subprocess:run", "subprocess"),
        (
            "library.call()",
            "tensorflow.python.framework.func_graph:func_graph_from_py_func",
            "retracing",
        ),
        ("library.call()", "unheard_of:thing", "slow-line"),
    ],
)
def test_named_and_unknown_causes_in_the_loop(tmp_path, at, beneath, name):
    report = diagnosed(tmp_path, train(lambda process, _: process.run("other", 0.02, at, beneath)))
    assert only(report) == (name, about(2), at)


def test_bursts_and_drift_are_described(tmp_path):
    bursts = train(lambda process, step: step % 50 in (10, 11) and process.run("other", 1, "library.call()"))
    assert "steps 11 to 12, 61 to 62" in diagnosed(tmp_path / "a", bursts)["findings"][0]["evidence"][1]
    drift = train(lambda process, step: process.run("other", 0.001 * step, "library.call()"))
    assert "slower with every step" in diagnosed(tmp_path / "b", drift)["findings"][0]["cause"]


@pytest.mark.parametrize(
    ("beneath", "found"),
    [
        ("somelib:fit", ["slow-start"]),
        ("keras.x:ImageDataGenerator.fit", ["whitening-fit"]),
        ("torch.nn.init:normal_", []),
    ],
)
def test_slow_starts(tmp_path, beneath, found):
    process = train(lambda process, step: step == 0 and process.run("other", 5, "prepare()", beneath))
    assert [finding["name"] for finding in diagnosed(tmp_path, process)["findings"]] == found


@pytest.mark.parametrize(
    ("label", "seconds", "options", "name", "saving"),
    [
        ("gc", lambda step: 0.3 * (step % 10 == 9), {}, "garbage-collection", 3),
        ("checkpoint", lambda step: 0.05, {}, "frequent-checkpoints", 5),
        ("forward_eval", lambda step: 0.1 * (step % 2), {}, "frequent-evaluation", 5),
        ("forward", lambda step: 0.5 * (step % 20 == 9), {}, "step-outliers", 2.5),
        ("forward", lambda step: 0.001 * step, {}, "slowing-steps", 5),
        ("forward", lambda step: 0.001 * step, {"subnormal_share": 0.5}, "subnormal-floats", 5),
        ("optimizer", lambda step: 0.1, {"model": {"dense_embedding": 9 * 10**7}}, "dense-embedding", 10),
        (
            "optimizer",
            lambda step: 0.1,
            {"optimizer": {"name": "Adam", "foreach": False, "fused": None}},
            "unfused-optimizer",
            7,
        ),
    ],
)
def test_causes_that_show_in_the_phases(tmp_path, label, seconds, options, name, saving):
    process = train(lambda process, step: seconds(step) and process.run(label, seconds(step), "torch.save("), **options)
    assert only(diagnosed(tmp_path, process))[:2] == (name, about(saving))


def test_recompiles(tmp_path):
    def each_step(process, step):
        if step < 8:
            process.run("compile", 1)
            process.site(
                "compile", "model(batch)", function="Net.forward", file="train.py", line=2, seconds=1, reason="x == 3"
            )

    report = diagnosed(tmp_path, train(each_step))
    assert only(report) == ("recompiles", about(7), "loss = model(batch)")
    assert "x == 3" in report["findings"][0]["evidence"][1]


@pytest.mark.parametrize(("has_bf16", "found"), [(False, ["emulated-half-precision"]), (True, [])])
def test_bfloat16_without_instructions(tmp_path, has_bf16, found):
    report = diagnosed(tmp_path, train(model={"dtype": "bfloat16"}), bf16=has_bf16)
    assert [finding["name"] for finding in report["findings"]] == found


def test_threads_beyond_a_containers_quota(tmp_path):
    process = train(lambda process, _: process.run("forward", 0.1, "model(batch)", cpu=0.05), torch_threads=64)
    report = diagnosed(tmp_path, process, cores=2, quota=2, reading=lambda at: {"throttled_s": at / 2})
    assert only(report)[::2] == ("cpu-quota", "torch.set_num_threads(threads)")


@pytest.mark.parametrize(("cores", "found"), [(16, ["one-thread"]), (2, [])])
def test_one_thread_on_an_idle_machine(tmp_path, cores, found):
    report = diagnosed(tmp_path, train(host=0.05, torch_threads=1), cores=cores, reading=lambda at: {"cpu_s": at})
    assert [finding["name"] for finding in report["findings"]] == found


def test_tiny_batches_on_the_cpu(tmp_path):
    process = train(fetching(0.00002), host=0.0005, steps=900, model={"shape": [2, 3]}, loader={})
    assert only(diagnosed(tmp_path, process))[0] == "small-batches"


def test_memory_growth_is_noted_with_the_line_that_the_probe_found(tmp_path):
    process = train(lambda process, step: process.usage.update(rss=step * 10**7))
    process.site("growth", "losses.append(", bytes_per_step=10**7, holds_graph=False)
    report = diagnosed(tmp_path, process)
    [note] = report["notes"]
    assert (note["name"], blamed(note), report["findings"]) == ("memory-growth", ["losses.append(loss)"], [])
    assert report["memory"]["growth_bytes_per_step"] == about(10**7, 0.05)


def ranks(extra, exchanges=1, accumulates=True):
    """`extra(rank, step)` is more forward time; each rank then waits for the slower."""

    def each_step(rank):
        def run(process, step):
            process.run("forward", extra(rank, step), "model(batch)", "torch.nn.modules.linear:forward")
            for _ in range(exchanges - 1):
                process.run("backward", 0.001)
                process.run("communication", 0.02)
                process.run("forward" if accumulates else "backward", 0.0001)
            process.run("backward", 0.001)
            process.run("communication", 0.02 + max(extra(0, step), extra(1, step)) - extra(rank, step))

        return run

    return [train(each_step(rank), pid=rank + 1, rank=rank) for rank in range(2)]


@pytest.mark.parametrize(
    ("extra", "says"),
    [
        (lambda rank, step: 0.001 + 0.06 * rank, "Rank 1 is"),
        (lambda rank, step: 0.001 + 0.06 * ((rank + step) % 2), "The ranks"),
    ],
)
def test_uneven_ranks(tmp_path, extra, says):
    report = diagnosed(tmp_path, *ranks(extra))
    assert only(report) == ("straggler", about(3), "loss = model(batch)")
    assert report["findings"][0]["cause"].startswith(says)


def test_gradients_exchanged_for_every_micro_batch(tmp_path):
    assert diagnosed(tmp_path / "once", *ranks(lambda *_: 0.001))["findings"] == []
    in_buckets = ranks(lambda *_: 0.001, exchanges=4, accumulates=False)
    assert diagnosed(tmp_path / "buckets", *in_buckets)["findings"] == []
    assert only(diagnosed(tmp_path / "often", *ranks(lambda *_: 0.001, exchanges=4)))[:2] == (
        "gradient-syncs",
        about(6),
    )


def test_a_debugger_left_on(tmp_path):
    process = train(
        lambda process, _: process.run("forward", 0.05, "model(batch)", "bdb:Bdb.trace_dispatch"),
        tracer="Bdb.trace_dispatch",
    )
    assert only(diagnosed(tmp_path, process))[:2] == ("tracer", about(5))


def test_rows_fetched_one_at_a_time(tmp_path):
    process = train(fetching(0.02), loader={"batch_size": 4096})
    assert only(diagnosed(tmp_path, process, cores=1))[:2] == ("row-by-row", about(1.7))


def test_cudnn_tuning_for_each_new_shape(tmp_path):
    def each_step(process, step):
        if step % 20 == 9:
            process.site("model", "model(batch)", **MODEL | {"device": "cuda", "shape": [64, step]})
            process.run("forward", 0.5, "model(batch)")

    report = diagnosed(tmp_path, train(each_step, model={"device": "cuda"}, cudnn_benchmark=True))
    assert only(report) == ("cudnn-autotuning", about(2.5), "torch.backends.cudnn.benchmark = True")


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_keras_set_up_again_for_each_batch(tmp_path, method):
    def each_step(process, step):
        process.site("keras_call", "keras_model.predict(", method=method, calls=step + 1)
        process.run("evaluation" if method == "predict" else "other", 0.06, "keras_model.predict(", "keras.src.x:y")

    found = only(diagnosed(tmp_path, train(each_step)))
    assert found == (f"keras-{method}-per-sample", about(5.6), "keras_model.predict(x)")


def test_keras_running_eagerly(tmp_path):
    process = train(
        lambda process, _: process.run("compute", 0.05, "library.call()", "keras.src.x:y"),
        keras_eager=True,
        keras="tensorflow",
    )
    for event in process.events:
        event |= {"late": False} if event["type"] == "stack" else {}
    assert only(diagnosed(tmp_path, process)) == ("keras-eager", about(4.5), "keras_model.compile(run_eagerly=True)")


def test_the_slowest_stage_of_our_own_loader(tmp_path):
    process = train(fetching(0.05, cpu=0), loader={"kind": "stoker", "workers": 2})
    stages = [{"name": "read", "wall_s": 13, "cpu_s": 1}, {"name": "decode", "wall_s": 1, "cpu_s": 1}]
    process.add("loader_stages", number=0, times={"stages": stages})
    [finding] = diagnosed(tmp_path, process)["findings"]
    assert (finding["name"], finding["saving_s"]) == ("slow-stage", about(5))
    assert "stage is read" in finding["cause"]


def test_compiling_the_kernels_is_no_slow_stage(tmp_path):
    process = train(fetching(0.05, cpu=0), loader={"kind": "stoker", "workers": 2})
    stages = [
        {"name": "compile kernels", "wall_s": 0.049 * STEPS, "cpu_s": 1},
        {"name": "read", "wall_s": 1, "cpu_s": 1},
    ]
    process.add("loader_stages", number=0, times={"stages": stages})
    assert diagnosed(tmp_path, process)["findings"] == []
