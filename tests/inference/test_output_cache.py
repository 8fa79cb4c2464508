from dataclasses import replace

import torch

from lit_rotinv.datasets.info import Batch, DataInfo
from lit_rotinv.evaluation.metrics import Evaluation
from lit_rotinv.evaluation.rotations import Predictor
from lit_rotinv.inference.engine import create_engine
from lit_rotinv.inference.output_cache import ENTRY_OVERHEAD_BYTES, OutputCache
from lit_rotinv.models.checkpoint import NormalizedModel
from lit_rotinv.models.fpn import LightFPN


def test_outputs_equal_those_of_the_function_within_the_size_limit():
    cache = OutputCache(torch.sin, 5 * (ENTRY_OVERHEAD_BYTES + 24))
    pool = torch.rand(9, 1, 2, 3)
    for _ in range(50):
        images = pool[torch.randint(9, (4,))]
        # The same bytes in another shape are another image.
        images = images.view(4, 1, 3, 2) if torch.rand(()) < 0.5 else images
        torch.testing.assert_close(cache(images), images.sin())
        assert len(cache.outputs) <= 5


def test_rotation_test_has_the_same_scores_with_fewer_passes(monkeypatch):
    info = DataInfo("x", "segmentation", ["a", "b"], [1, 1], [0], [1], [0, 1], {"test": 1}, "")
    options = {"encoder": "test_resnet", "pretrained": False, "width": 8}
    model = NormalizedModel("fpn_fast", options, replace(info, crop_size=32))
    batch = Batch(torch.randn(1, 1, 45, 70), torch.randint(2, (1, 45, 70)), torch.tensor([0]))
    counts = []
    results = []

    def count_images(network, images):
        counts[-1] += len(images)
        return images[:, :, ::4, ::4] * torch.tensor([1, -1]).view(2, 1, 1)

    monkeypatch.setattr(LightFPN, "compute_coarse_logits", count_images)
    for reuse_outputs in (False, True):
        counts.append(0)
        engine = create_engine(model, torch.device("cpu"), 0, reuse_outputs=reuse_outputs)
        evaluation = Evaluation(Predictor.from_model(model, engine), info, "test", 1)
        evaluation.update(batch)
        results.append(evaluation.compute())
    assert results[0] == results[1] and 0.3 < results[0][0]["test/accuracy"] < 0.7
    assert counts[1] < counts[0] / 2.5
