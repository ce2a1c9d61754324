import functools
import io
import os
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import drawbar
from drawbar.testing import tiny_run
from drawbar_data import ImageFolder

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **options)


def decoded(image, name="a.png", source=None, **options):
    shutil.rmtree("one", ignore_errors=True)
    save(f"one/class/{name}", image, **options)
    return ImageFolder("one", **source or {})[0]["inputs"]


def keys(source):
    return [source.sample_key(index) for index in range(len(source))]


@pytest.fixture(params=["local", "remote"])
def place(request, tmp_path):
    """Gives the URL of a folder, after copying the working folder to a store if the test is remote."""

    def url_of(folder):
        if request.param == "local":
            return folder
        for path in filter(Path.is_file, Path().rglob("*")):
            drawbar.Location(f"memory://{tmp_path}/{path}").write(path.read_bytes())
        return f"memory://{tmp_path}/{folder}"

    return url_of


def test_classes_order_and_stray_files(place):
    images = ["cat/10.png", "cat/2.JPG", "cat/kittens/1.webp", "cat-like/a.bmp", "dog/[1].png", "dog/1.png"]
    strays = ["preview.png", "cat/._2.JPG", ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "dog/@eaDir/a.png"]
    for name in images + strays:
        save(f"set[1]/{name}", format="PNG")
    for name in ("README.md", "cat/Thumbs.db", "dog/.DS_Store", "dog/1.xml"):
        Path("set[1]", name).write_text("not an image")
    source = ImageFolder(place("set[1]"))
    assert keys(source) == [*images[:4], "dog/1.png", "dog/[1].png"]
    assert (source.classes, source.targets) == (["cat", "cat-like", "dog"], [0, 0, 0, 1, 2, 2])
    assert [sample["targets"] for sample in source] == source.targets
    assert all(torch.equal(sample["inputs"], TENSOR) for sample in source)


def test_links_are_followed_but_not_in_a_circle():
    save("elsewhere/a.png")
    save("set/cat/a.png")
    Path("set/dog").symlink_to("../elsewhere")
    Path("set/cat/up").symlink_to("..")
    assert keys(ImageFolder("set")) == ["cat/a.png", "dog/a.png"]
    Path("set/cat/b.png").symlink_to("gone.png")
    with pytest.raises(drawbar.DataError, match=r"cat/b\.png"):
        ImageFolder("set")


def test_a_split_that_lacks_a_class_has_the_targets_of_the_training_split(place):
    for name in ("train/ant", "train/bee", "train/cat", "val/cat", "other/cat", "test/cat", "test/eel"):
        save(f"{name}/a.png")
    assert ImageFolder(place("val")).targets == ImageFolder(place("other"), classes=place("train")).targets == [2]
    assert ImageFolder(place("val"), classes=["cat", "ant"]).targets == [0]
    with pytest.raises(drawbar.ConfigError, match=r"has the class 'eel', which .*train lacks"):
        ImageFolder(place("test"))
    with pytest.raises(drawbar.ConfigError, match=r"unknown class 'cat'\. Did you mean 'cats'"):
        ImageFolder(place("val"), classes=["cats"])


def test_a_folder_without_images_is_a_class_only_if_it_is_listed(place):
    save("set/b/a.png")
    Path("set/a").mkdir()
    Path("set/a/notes.txt").touch()
    with pytest.raises(drawbar.DataError, match=r"folder 'a' in .*set has no images"):
        ImageFolder(place("set"))
    assert ImageFolder(place("set"), classes=["a", "b"]).targets == [1]
    with pytest.raises(drawbar.DataError, match="no images in subfolders"):
        ImageFolder(place("set/b"))
    with pytest.raises(drawbar.DataError, match="does not exist"):
        ImageFolder(place("gone"))


def test_accents_as_macos_stores_them():
    for name in ("mac/e\u0301te\u0301", "mac/fall", "linux/\xe9t\xe9", "linux/fall"):
        save(f"{name}/a.png")
    assert ImageFolder("mac").classes == ["fall", "\xe9t\xe9"]
    assert ImageFolder("mac").fingerprint() == ImageFolder("linux").fingerprint()


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation(name, orientation, turns):
    (exif := Image.Exif())[0x0112] = orientation
    upright = decoded(None, name)
    assert torch.equal(decoded(None, name, exif=exif), upright.rot90(turns, (1, 2)))


def test_gray_bilevel_palette_and_cmyk():
    assert torch.equal(decoded(Image.fromarray(PIXELS[..., 0])), TENSOR[:1].expand(3, -1, -1))
    assert torch.equal(decoded(Image.fromarray(PIXELS[..., 0]), source={"mode": "L"}), TENSOR[:1])
    assert torch.equal(decoded(Image.fromarray(PIXELS[..., 0] > 99))[1], (TENSOR[0] > 0.39).float())
    (indexed := Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))).putpalette(PIXELS.tobytes())
    assert torch.equal(decoded(indexed), TENSOR)
    assert torch.equal(decoded(indexed, "a.gif"), TENSOR)
    assert decoded(indexed, transparency=0)[:, 0, 0].tolist() == [1, 1, 1]
    assert decoded(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "a.tiff").flatten().tolist() == [0, 1, 1]


def test_transparent_areas_are_white_unless_alpha_is_kept():
    image = Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]]))
    alpha = TENSOR[:1]
    torch.testing.assert_close(decoded(image), TENSOR * alpha + 1 - alpha, rtol=0, atol=1 / 255)
    assert torch.equal(decoded(image, source={"mode": "RGBA"}), torch.cat([TENSOR, alpha]))
    assert decoded(Image.new("LA", (1, 1), (0, 0)), source={"mode": "L"}).item() == 1


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_16_bits_keep_their_range_and_precision(name):
    values = np.array([[0, 1, 256, 30_000, 65_535]], np.uint16)
    expected = torch.from_numpy(values / 65535).float()
    torch.testing.assert_close(decoded(Image.fromarray(values), name), expected.expand(3, 1, 5), rtol=0, atol=1e-7)
    resized = decoded(Image.fromarray(np.full((4, 4), 300, np.uint16)), name, {"size": 2, "mode": "RGBA"})
    assert resized[:, 0, 0].tolist() == pytest.approx([300 / 65535] * 3 + [1])


def test_size_covers_and_crops_the_center():
    assert torch.equal(decoded(None, source={"size": 4}), TENSOR[:, :, 1:5])
    assert decoded(None, source={"size": [3, 9]}).shape == (3, 3, 9)
    with pytest.raises(drawbar.ConfigError, match="size: must be"):
        ImageFolder("one", size=[3, 9, 9])


def test_a_broken_file_is_named(place):
    Image.fromarray(PIXELS).resize((99, 99)).save(jpeg := io.BytesIO(), "JPEG")
    Image.fromarray(PIXELS).save(postscript := io.BytesIO(), "EPS")
    save("set/a/floats.tiff", Image.new("F", (1, 1), 7.0))
    contents = {"cut": jpeg.getvalue()[:-200], "empty": b"", "html\x1b": b"<html>", "ps": postscript.getvalue()}
    for name, content in contents.items():
        Path(f"set/a/{name}.jpg").write_bytes(content)
    source = ImageFolder(place("set"))
    causes = [
        "cut.jpg.*truncated",
        "empty.jpg",
        "floats.tiff.*scale",
        r"html\\x1b.jpg",
        "ps.jpg.*not in an image format",
    ]
    for index, cause in enumerate(causes):
        with pytest.raises(drawbar.DataError, match=f"cannot decode .*set/a/{cause}"):
            source[index]


def test_the_fingerprint_follows_content_labels_and_options_but_not_the_location(place):
    for name in ("a/1.bmp", "a/2.bmp", "b/3.bmp"):
        save(f"set/{name}")
    shutil.copytree("set", "moved")
    seen = [ImageFolder("set").fingerprint()]
    assert ImageFolder(place("moved")).fingerprint() == seen[0]
    seen += [ImageFolder("set", **o).fingerprint() for o in ({"size": 2}, {"mode": "L"}, {"classes": ["b", "a"]})]
    for change in (
        lambda: save("set/a/2.bmp", Image.fromarray(~PIXELS)),
        lambda: os.rename("set/a/2.bmp", "set/b/2.bmp"),
    ):
        change()
        seen.append(ImageFolder("set").fingerprint())
    assert len(set(seen)) == 6


def test_above_the_limit_the_fingerprint_has_all_sizes_and_reads_some_files(monkeypatch):
    monkeypatch.setattr("drawbar_data.image_folder.FULL_CHECK_BYTES", 10)
    for number in range(3):
        save(f"set/a/{number}.bmp")
    seen = [ImageFolder("set").fingerprint()]
    for number, pixels in [(1, ~PIXELS), (1, PIXELS[1:]), (2, ~PIXELS)]:
        save(f"set/a/{number}.bmp", Image.fromarray(pixels))
        seen.append(ImageFolder("set").fingerprint())
    assert seen[0] == seen[1] != seen[2] != seen[3]


@pytest.mark.slow
def test_workers_read_from_s3(bucket):
    for number in range(8):
        Image.new("L", (1, 4), number).save(file := io.BytesIO(), "PNG")
        drawbar.Location(f"{bucket}/val/{number % 2}/{number}.png").write(file.getvalue())

    def loss(model, batch):
        assert torch.equal((batch["inputs"][:, 0, 0, 0] * 255).round().long() % 2, batch["targets"])
        return model(batch["inputs"].flatten(1)).mean()

    source = {"use": "image_folder", "path": f"{bucket}/val", "mode": "L"}
    assert tiny_run(train_data=source, validation_data={}, loss=loss, training={"num_workers": 1}).finished


class Compose:
    """These have the form of torchvision's transforms."""

    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, img):
        return functools.reduce(lambda image, transform: transform(image), self.transforms, img)


class ToTensor:
    def __call__(self, pic):
        if not isinstance(pic, Image.Image):
            raise TypeError("pic should be PIL Image or ndarray")
        return torch.from_numpy(np.array(pic)).permute(2, 0, 1) / 255


class Flip(nn.Module):
    def forward(self, *inputs):
        return inputs[0].flip(-1)


class FlipSample:
    def __call__(self, sample):
        return {**sample, "inputs": sample["inputs"].flip(-1)}


def flip_tensor(x: torch.Tensor, dimension=-1):
    return x.flip(dimension)


def flip_dict(x: "dict[str, torch.Tensor]"):
    return FlipSample()(x)


@pytest.mark.parametrize(
    "function",
    [
        Compose(ImageOps.mirror, ToTensor()),
        Compose(ToTensor(), Flip()),
        Compose(ImageOps.mirror),
        Compose(Flip()),
        nn.Sequential(Flip()),
        Flip(),
        ImageOps.mirror,
        lambda img: img.flip(-1),
        functools.partial(flip_tensor, dimension=2),
        FlipSample(),
        flip_dict,
        lambda s: FlipSample()(s),
    ],
)
def test_a_map_gets_a_pil_image_a_tensor_or_the_sample(function):
    save("set/a/1.png")
    source = ImageFolder("set")
    torch.testing.assert_close(source.apply_map(function, source[0]), {"inputs": TENSOR.flip(-1), "targets": 0})


def test_a_transform_may_drop_a_sample_or_give_several_views_and_its_errors_pass():
    save("set/a/1.png")
    source = ImageFolder("set")
    assert source.apply_map(lambda image: None, source[0]) is None
    torch.testing.assert_close(source.apply_map(lambda tensor: [tensor] * 2, source[0])["inputs"], [TENSOR] * 2)
    with pytest.raises(ZeroDivisionError):
        source.apply_map(lambda image: 1 / 0, source[0])


def test_a_remote_class_folder_whose_listing_fails_once_keeps_its_images(tmp_path, monkeypatch):
    for name in ("a/0.png", "b/0.png", "b/more/1.png", "@eaDir/0.png"):
        drawbar.Location(f"memory://{tmp_path}/{name}").write(b"image")
    store = fsspec.get_filesystem_class("memory")
    ls, failures = store.ls, {"more": ConnectionResetError(), "@eaDir": PermissionError()}

    def failing(self, path, **options):
        if error := failures.pop(Path(path).name, None):
            raise error
        return ls(self, path, **options)

    monkeypatch.setattr(store, "find", fsspec.AbstractFileSystem.find)  # folder by folder, as over SFTP or HTTP
    monkeypatch.setattr(store, "ls", failing)
    assert keys(ImageFolder(f"memory://{tmp_path}")) == ["a/0.png", "b/0.png", "b/more/1.png"]
    assert list(failures) == ["@eaDir"]
