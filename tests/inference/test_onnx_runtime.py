from unittest.mock import Mock

import onnxruntime

from lit_rotinv.inference.onnx_runtime import create_session


def test_telemetry_is_disabled_before_a_session_exists(monkeypatch, tmp_path):
    recorder = Mock()
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", recorder.disable_telemetry)
    monkeypatch.setattr(onnxruntime, "InferenceSession", recorder.open_session)
    create_session(tmp_path / "model.onnx")
    assert [call[0] for call in recorder.mock_calls] == ["disable_telemetry", "open_session"]
