import csv
import json
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pytest
import rasterio
import torch
from helpers import read_band, read_json, run_cli, write_image, write_tiff
from mlflow.utils.proto_json_utils import parse_tf_serving_input

import lit_rotinv
from data_modules.images.mnist import Digits
from data_modules.scenes.synthetic import draw_scene
from lit_rotinv.models.checkpoint import NormalizedModel

SCENE = draw_scene(99, 200)[0]
BANDS = SCENE.transpose(2, 0, 1)


def change_training_data(run, **fields):
    checkpoint = torch.load(f"{run}/best.ckpt")
    checkpoint["rotinv"]["data"] |= fields
    torch.save(checkpoint, f"{run}/best.ckpt")


def test_geotiff_map_keeps_georeferencing_nodata_names_and_colors(project):
    change_training_data("runs/scenes", mirror_nodata=False)
    bands = BANDS[:, :96, :160].copy()
    bands[:, :10] = 0
    write_tiff("in/area.v2.tif", bands, pixel_size=0.5, nodata=0)
    run_cli("predict", "runs/scenes", "in", "--out", "out", "--confidence", "--tile", 160)
    with rasterio.open("in/area.v2.tif") as source, rasterio.open("out/area.v2.tif") as result:
        assert (result.crs, result.transform, result.nodata) == (source.crs, source.transform, 255)
        assert result.profile["tiled"] and result.compression
        assert result.tags()["class_4"] == "water" and result.colormap(1)[4][:3] == (0, 0, 255)
        labels = result.read(1)
    pixels = torch.from_numpy(np.where(bands.any(0), bands, np.nan)).float()
    confidence, expected = (
        lit_rotinv.load("runs/scenes")(pixels[None])[0].softmax(0).detach().max(0)
    )
    assert (labels[:10] == 255).all() and (labels[10:] == expected[10:].numpy()).mean() > 0.999
    np.testing.assert_allclose(
        read_band("out/area.v2.confidence.tif")[10:], 100 * confidence[10:], atol=0.51
    )
    assert {path.name for path in Path("out").iterdir()} == {
        f"area.v2.{end}" for end in ("tif", "confidence.tif", "preview.jpg", "areas.csv")
    }


@pytest.mark.parametrize("scale", [1, 0.7])
@pytest.mark.parametrize("size", [(20, 27), (97, 131), (200, 150)])
def test_rotated_image_gives_the_rotated_map(project, size, scale):
    change_training_data("runs/scenes", scale=scale)
    for count in range(4):
        write_image(f"in/{count}.png", np.rot90(SCENE[: size[0], : size[1]], count))
    assert not lit_rotinv.predict("runs/scenes", "in", "out", tile=64).failures
    maps = [np.rot90(read_band(f"out/{count}.png"), -count) for count in range(4)]
    assert maps[0].shape == size and all((other == maps[0]).all() for other in maps)
    assert size[0] < 32 or len(np.unique(maps[0])) > 1


def test_other_pixel_sizes_are_resampled_or_rejected(project):
    change_training_data("runs/scenes", pixel_size=[1.0, 1.0])
    write_tiff("in/same.tif", BANDS, pixel_size=1)
    write_tiff("in/finer.tif", BANDS.repeat(4, 1).repeat(4, 2), pixel_size=0.25)
    write_tiff("in/coarse.tif", BANDS, pixel_size=30)
    assert "coarse.tif: its pixels are 30 m" in run_cli(
        "predict", "runs/scenes", "in", "--out", "out", fails=True
    )
    assert (read_band("out/finer.tif")[2::4, 2::4] == read_band("out/same.tif")).mean() > 0.75
    assert not Path("out/coarse.tif").exists()


def test_invalid_files_are_named_and_others_are_predicted(project):
    write_image("in/z good.PNG", SCENE)
    write_tiff("in/five.tif", np.ones((5, 40, 40), np.uint8))
    write_tiff("in/deep.tif", BANDS.astype(np.uint16) * 40)
    write_tiff("in/flat.tif", np.full((3, 9, 9), 10_000, np.uint16))
    write_tiff("in/reflectance.tif", BANDS.astype(np.float32) / 255)
    Path("in/cut.png").write_bytes(Path("in/z good.PNG").read_bytes()[:50_000])
    output = run_cli("predict", "runs/scenes", "in", "missing.png", "--out", "out", fails=True)
    for message in (
        "five.tif: has 5 band",
        "deep.tif: its uint16 values",
        "flat.tif: its uint16 values",
        "reflectance.tif: its float32",
        "cut.png: corrupt",
        "missing.png: no such",
    ):
        assert message in output
    assert {path.name for path in Path("out").iterdir()} == {"z good.png", "z good.preview.jpg"}


def test_results_replace_neither_inputs_nor_each_other(project):
    before = write_image("in/a.png", SCENE).read_bytes()
    assert "would replace the input" in run_cli(
        "predict", "runs/scenes", "in", "--out", "in", "--overwrite", fails=True
    )
    assert Path("in/a.png").read_bytes() == before
    write_image("in/a.jpg", SCENE)
    assert "would replace the result of" in run_cli(
        "predict", "runs/scenes", "in", "--out", "out", fails=True
    )
    assert "exists already" in run_cli(
        "predict", "runs/scenes", "in/a.png", "--out", "out", fails=True
    )
    run_cli("predict", "runs/scenes", "in/a.png", "--out", "out", "--overwrite")


def test_classifier_table_escapes_formulas(project):
    change_training_data("runs/digits", classes=[f"={digit}" for digit in range(10)])
    data = Digits()
    _ = data.info
    images = data.get_evaluation_batch("test", range(6)).images
    for index, image in enumerate(images.byte().numpy()):
        write_image(f"=in/{index}.png", image[0] if index % 2 else np.dstack([image[0]] * 3))
    run_cli("predict", "runs/digits", "=in", "--out", "out")
    rows = list(csv.DictReader(Path("out/predictions.csv").read_text().splitlines()))
    expected = lit_rotinv.load("runs/digits")(images).argmax(1).tolist()
    assert [(row["file"], row["class"]) for row in rows] == [
        (f"'=in/{i}.png", f"'={c}") for i, c in enumerate(expected)
    ]


def test_audit_with_and_without_labels(project):
    assert "No layer breaks" in run_cli("audit", "runs/digits", "--limit", 40)
    result = read_json("runs/digits/audit/audit.json")
    assert (
        result["changed_percent"]["90"] == 0 < result["changed_percent"]["30"] and result["scores"]
    )
    run_cli(
        "audit", "runs/scenes", "--images", write_image("a.png", SCENE[:70, :90]), "--out", "out"
    )
    assert (
        read_json("out/audit.json")["changed_percent"]["270"] == 0
        and Path("out/changes.png").exists()
    )


def test_onnx_normalizes_inside_and_takes_any_size(project):
    change_training_data("runs/scenes", bands=[3, 2, 1], scale=0.5, pixel_size=[2, 2])
    run_cli("export", "runs/scenes", "--out", "model.onnx")
    images = BANDS[None, :, :51, :78].astype(np.float32)
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["bands"], metadata["scale"], metadata["tile_size"]) == ([3, 2, 1], 0.5, 32)
    assert "NaN" in metadata["nodata"] and metadata["pixel_size_m"] == [2, 2]
    (logits,) = session.run(None, {"images": images})
    np.testing.assert_allclose(
        logits, lit_rotinv.load("runs/scenes")(torch.from_numpy(images)).detach(), atol=1e-3
    )


@pytest.mark.parametrize("name", ["steerable", "sift_invariant"])
def test_mlflow_loads_an_exported_model(project, name):
    data = lit_rotinv.load("runs/digits").data
    model = NormalizedModel(name, {}, data).eval()
    torch.save({"rotinv": model.get_metadata(), "state_dict": model.state_dict()}, "other.ckpt")
    run_cli("export", "other.ckpt", "--out", "model")
    images = torch.randint(255, (5, 1, 28, 28)).float()
    loaded = mlflow.pyfunc.load_model("model")
    # The scoring server converts JSON by the signature.
    request = parse_tf_serving_input(
        {"inputs": images.int().tolist()}, loaded.metadata.get_input_schema()
    )
    np.testing.assert_array_equal(
        loaded.predict(request)["logits"], loaded.predict(images.numpy())["logits"]
    )
    assert loaded.input_example is not None
    logits = loaded.predict(images.numpy())["logits"]
    np.testing.assert_allclose(logits, model(images).detach(), atol=1e-4)


def test_training_band_numbers_do_not_apply_to_another_layout(project):
    change_training_data("runs/scenes", bands=[1, 2, 3], stored_bands=[4])
    write_tiff("in/rgb.tif", BANDS)
    write_tiff("in/bgr.tif", BANDS[::-1], names=["blue", "green", "red"])
    write_tiff("in/eight.tif", np.ones((8, 40, 40), np.uint8))
    assert "eight.tif: has 8 band" in run_cli(
        "predict", "runs/scenes", "in", "--out", "out", fails=True
    )
    assert (read_band("out/rgb.png") == read_band("out/bgr.png")).all()


def test_classifier_maps_the_patches_of_a_large_raster(project):
    change_training_data("runs/digits", source_size=28)
    data = Digits()
    images = data.get_evaluation_batch("test", range(data.info.sizes["test"])).images[:12]
    mosaic = images.view(3, 4, 28, 28).transpose(1, 2).reshape(1, 84, 112).byte().numpy()
    run_cli("predict", "runs/digits", write_tiff("a.tif", mosaic, pixel_size=2), "--out", "out")
    with rasterio.open("out/a.tif") as result, rasterio.open("a.tif") as source:
        assert result.bounds == source.bounds and result.res == (56, 56)
        expected = lit_rotinv.load("runs/digits")(images).argmax(1).view(3, 4)
        assert result.read(1).tolist() == expected.tolist()
