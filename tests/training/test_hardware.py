import pytest
import torch

from hcl_bench.cli.config import load_settings
from hcl_bench.errors import UserError
from hcl_bench.training.hardware import choose_hardware, configured_torch


def mock_gpus(monkeypatch, gpu_count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))


def test_cuda_without_gpu_is_rejected(monkeypatch):
    mock_gpus(monkeypatch, 0)
    assert choose_hardware(load_settings()).device.type == "cpu"
    with pytest.raises(UserError, match="device is cuda, but torch finds 0 GPUs: use auto, cpu"):
        choose_hardware(load_settings("device=cuda"))


def test_jobs_get_gpus_round_robin_unless_device_has_index(monkeypatch):
    mock_gpus(monkeypatch, 2)
    assert [choose_hardware(load_settings(), slot).device.index for slot in range(3)] == [0, 1, 0]
    assert choose_hardware(load_settings("device=cuda:0"), slot=1).device.index == 0


@pytest.mark.parametrize(
    ("model", "native", "expected"),
    [("hinton", True, "bfloat16"), ("hinton", False, "float32"), ("lenet5", True, "float32")],
)
def test_bfloat16_requires_native_support_and_model_fast_path(model, native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native})
    assert choose_hardware(load_settings(f"model={model}", "device=cpu")).precision == expected


def test_configured_torch_restores_global_state():
    def get_torch_state():
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

    before, settings = (
        get_torch_state(),
        load_settings("threads=2", "deterministic=true", "device=cpu"),
    )
    with configured_torch(settings, choose_hardware(settings)):
        assert get_torch_state() == (2, True)
    assert get_torch_state() == before


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["device=cpu", "precision=float32"], True),
        (["device=cpu", "precision=bfloat16"], False),
        (["device=cuda", "precision=float32"], False),
    ],
)
def test_winograd_is_enabled_only_for_float32_on_cpu(overrides, expected, monkeypatch):
    mock_gpus(monkeypatch, 1)
    assert choose_hardware(load_settings("model=resnet18", *overrides)).winograd is expected


def test_unusable_gpu_is_reported_in_one_line(monkeypatch, capsys):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand much more")

    mock_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert choose_hardware(load_settings()).device.type == "cpu"
    (line,) = capsys.readouterr().out.splitlines()
    assert "cannot use this GPU (CUDA error: no kernel image is available)" in line
    with pytest.raises(UserError, match="cannot use this GPU"):
        choose_hardware(load_settings("device=cuda"))


def test_denormals_are_flushed_in_every_thread_and_only_inside_the_context():
    def count_denormals():
        return int((torch.full((10**6,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())

    settings, thread_count = load_settings("device=cpu"), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        before = count_denormals()
        with configured_torch(settings, choose_hardware(settings)):
            inside = count_denormals()
        assert (before, inside, count_denormals()) == (10**6, 0, 10**6)
    finally:
        torch.set_num_threads(thread_count)
