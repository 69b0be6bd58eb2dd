"""A GPU's profile: shipped, derived from its properties, or calibrated and stored."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import labels, normal, python

import inductor_ext
from inductor_ext import ops
from inductor_ext._commands import calibrate
from inductor_ext._settings import GPUS
from inductor_ext.kernels.launch import devices, steps
from inductor_ext.patterns.core import cards, profiles
from inductor_ext.patterns.core.profiles import Identity, Profile

GPU, RATES = torch.device("cuda", 0), Profile(2e12, 3e14, 1.5e14, 2e13, 2.9e14, 5e13, 1e13)
# As the first release with profiles wrote it. Every later one must read it.
FORMAT_1 = """{"format": 1, "gpu": {"name": "NVIDIA H20", "sm_count": 78}, "rates": {"bandwidth": 2e12, "half": 3e14,
"tf32": 1.5e14, "fp32": 2e13, "fused_half": 2.9e14, "fused_tf32": 5e13, "fused_fp32": 1e13}}"""
H20 = Identity("NVIDIA H20", 78)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    yield
    devices._gpu.cache_clear()


@pytest.fixture
def install(monkeypatch):
    def install(name, sm_count):
        memory = {"total_memory": 80 << 30, "memory_clock_rate": 2619000, "memory_bus_width": 5120}
        given = SimpleNamespace(
            name=name, major=9, minor=0, multi_processor_count=sm_count, clock_rate=1980000, **memory
        )
        given.shared_memory_per_multiprocessor = 228 << 10
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: given)
        devices._gpu.cache_clear()

    return install


def write(text):
    (path := profiles.path_of(H20)).parent.mkdir()
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_names_that_a_user_may_give():
    assert tuple(cards.NAMED) == GPUS
    with pytest.raises(ValueError, match=r"gpu must be one of h100, h200, .*not 'h1000'"):
        inductor_ext.Backend(gpu="h1000")


@pytest.mark.parametrize(
    ("name", "sm_count", "origin"),
    [("NVIDIA H100 80GB HBM3", 132, "shipped"), ("NVIDIA H100 80GB HBM3", 60, "derived"), (*H20, "derived")],
)
def test_only_an_h100_is_taken_for_one(name, sm_count, origin, install):
    install(name, sm_count)
    card = cards.present(GPU)
    assert card.origin == origin and card.device.hopper
    assert card.profile == cards.named("h100").profile if origin == "shipped" else card.profile.half < 148e12


def test_a_derived_profile_errs_towards_stock():
    guessed, measured = cards.derived(cards.NAMED["h100"]), cards.named("h100").profile
    assert guessed.half / guessed.bandwidth < measured.half / measured.bandwidth
    assert guessed.fused_half / guessed.half < measured.fused_half / measured.half


def test_a_stored_profile_is_used(install):
    install(*H20)
    assert profiles.store(H20, RATES) == profiles.path_of(H20)
    assert cards.present(GPU)[-2:] == (RATES, "calibrated")
    assert cards.present(GPU, calibrated=False).origin == "derived"


def test_format_1():
    write(FORMAT_1)
    assert profiles.stored(H20) == RATES
    assert json.loads(profiles.store(H20, RATES).read_text()) == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        (FORMAT_1[:90], "line 1"),
        (b"\x80\x81\x82\x83", "decode"),
        ("[]", "list indices"),
        ("{}", "it has no 'format'"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "its format is 2, and this release reads 1"),
        (FORMAT_1.replace("H20", "A100"), "it was measured on NVIDIA A100 with 78 SMs"),
        (FORMAT_1.replace('"half": 3e14,', ""), "'half'"),
        *((FORMAT_1.replace("3e14", it), "its half is .*not a rate") for it in ("0", "NaN", "1e999", '"3"', "true")),
    ],
)
def test_a_damaged_or_foreign_profile(text, cause):
    with pytest.raises(ValueError, match=f"{re.escape(str(write(text)))} is not a profile .*{cause}.*calibrate"):
        profiles.stored(H20)


def test_the_carveout_leaves_sms_alone(install):
    install("NVIDIA H100 80GB HBM3", 132)
    whole = cards.present(GPU)
    torch._C._set_sm_carveout_experimental(33)
    try:
        card = cards.present(GPU)
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert (card.device.sm_count, card.origin, card.profile.half) == (99, "shipped", 0.75 * whole.profile.half)


def test_a_refused_cooperative_launch_is_done_without(monkeypatch):
    def describe(device):
        return (found := real(device))._replace(cooperative=found.ordinal not in devices._not_cooperative)

    def bound(launch, buffers):
        def refuse():
            raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")

        return refuse if launch.options.get("launch_cooperative_grid") else bind(launch, buffers)

    real, bind, z = devices.describe, steps.Launch.bound, normal(600, 520, grad=False)
    monkeypatch.setattr(devices, "_not_cooperative", set())
    monkeypatch.setattr(devices, "describe", describe)
    monkeypatch.setattr(steps.Launch, "bound", bound)
    with pytest.warns(RuntimeWarning, match="a launch for each Sinkhorn half-step"):
        got = ops.sinkhorn(z, 2, log=True)
    torch.testing.assert_close(got, z.log_softmax(-1).log_softmax(-2))


def test_calibration_times_every_rate(monkeypatch, capsys, without_kernels):
    for name, value in {"SUSTAINED": 1e-3, "ROWS": 16, "DEPTH": 16, "COLUMNS": 32, "ELEMENTS": 64}.items():
        monkeypatch.setattr(calibrate, name, value)
    before, profile = torch.backends.cuda.matmul.fp32_precision, calibrate.measure(torch.device("cpu"))
    profiles.store(H20, profile)
    assert profiles.stored(H20) == profile and torch.backends.cuda.matmul.fp32_precision == before
    assert capsys.readouterr().err.count("ended after") == len(profile)


def test_calibration_without_a_gpu():
    done = python("-m", "inductor_ext", "calibrate", env={"CUDA_VISIBLE_DEVICES": "-1"}, check=False)
    assert done.returncode == 2 and "there is no GPU to measure" in done.stderr


@pytest.mark.gpu
def test_a_damaged_profile_stops_a_compilation():
    profiles.store(cards.properties_of(GPU).identity, RATES).write_text("{")
    with pytest.raises(Exception, match="is not a profile of"):
        torch.compile(torch.sin, backend=inductor_ext.backend)(normal(3))


@pytest.mark.gpu
def test_a_loss_under_a_carveout():
    x, w, y = (
        normal(900, 256, dtype=torch.bfloat16),
        normal(5000, 256, std=0.1, dtype=torch.bfloat16),
        labels(900, classes=5000),
    )
    want = torch.autograd.grad(F.cross_entropy(x.double() @ w.double().T, y), (x, w))
    torch._C._set_sm_carveout_experimental(31)
    try:
        got = torch.autograd.grad(ops.linear_cross_entropy(x, w, y), (x, w))
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert all((a - b).norm() < 8e-3 * b.norm() for a, b in zip(got, want, strict=True))
