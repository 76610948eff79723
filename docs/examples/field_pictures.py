"""Makes the pictures of docs/fields.md from the specs. It needs Pillow.

python docs/examples/field_pictures.py docs/images
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import pgmc

SPECS = Path(__file__).parents[2] / "specs"
CLUES = "008060000020800000070000201007603500030001000400700002600020000000900007041050000"


def to_image(colours, zoom):
    """Return an image from an array of RGB colours, or of greys from 0 to 1."""
    values = np.asarray(colours)
    values = values if values.ndim == 3 else 255 * values.clip(0, 1)
    image = Image.fromarray(values.astype(np.uint8)).convert("RGB")
    return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)


def paint_states(states, palette, zoom):
    return to_image([[palette[state] for state in row] for row in states], zoom)


def tile_images(panels):
    """Return one row of images, from a mapping of captions to images of equal size."""
    (width, height), margin = next(iter(panels.values())).size, 12
    figure = Image.new("RGB", (len(panels) * (width + margin) + margin, height + 44), "white")
    canvas, font = ImageDraw.Draw(figure), ImageFont.load_default(15)
    for i, (caption, image) in enumerate(panels.items()):
        left = margin + i * (width + margin)
        figure.paste(image, (left, margin))
        canvas.rectangle((left - 1, margin - 1, left + width, margin + height), outline="grey")
        canvas.text((left + width / 2, height + 28), caption, "black", font, "mm")
    return figure


def draw_crops():
    model = pgmc.read(SPECS / "crops.pgm").compile()
    palette = {
        "wheat": (238, 204, 102),
        "maize": (204, 102, 51),
        "beans": (51, 119, 68),
        "rice": (119, 187, 221),
    }
    panels = {}
    for alike in (0.0, 0.8, 1.05):
        samples = model.with_params({"alike": alike}).sample(1, method="gibbs", seed=1)
        panels[f"alike = {alike}"] = paint_states(samples["crop"][0], palette, 6)
    return panels


def draw_denoise():
    glyph = Image.new("1", (128, 128), 1)
    ImageDraw.Draw(glyph).text((64, 60), "&", 0, ImageFont.load_default(150), "mm")
    clean = np.where(np.asarray(glyph), 1, -1)
    noisy = clean * np.random.default_rng(0).choice([1, -1], clean.shape, p=[0.9, 0.1])
    case = pgmc.read(SPECS / "denoise.pgm").compile().given(pixel=noisy)
    best = np.asarray(case.best(method="approx").states["s"])
    return {
        "clean": to_image(clean, 2),
        f"noisy: {np.mean(noisy != clean):.1%} wrong": to_image(noisy, 2),
        f"best: {np.mean(best != clean):.1%} wrong": to_image(best, 2),
        "bp: the chance of white": to_image(case.marginals(method="bp")["s"].probs[..., 1], 2),
    }


def draw_segmentation():
    model = pgmc.read(SPECS / "segmentation.pgm").compile()
    labels = np.array(model.nodes["label"])
    colours = [(51, 102, 170), (34, 85, 51), (136, 187, 85), (238, 221, 170)]
    palette = dict(zip(labels, colours))
    y, x = np.mgrid[-1:1:128j, -1:1:128j]
    inland = 1 - np.hypot(x, y) + 0.1 * np.sin(5 * x + 2 * y) + 0.08 * np.cos(7 * y - x)
    truth = np.array([0, 3, 2, 1])[np.digitize(inland, [0.15, 0.3, 0.6])]
    shades = model.params["shade"]
    pixels = np.random.default_rng(0).normal(shades[truth], model.params["noise"])
    nearest = labels[np.abs(pixels[..., None] - shades).argmin(axis=-1)]
    best = np.asarray(model.given(pixel=pixels).best(method="approx").states["label"])
    return {
        "the ground": paint_states(labels[truth], palette, 2),
        "its noisy image": to_image(pixels, 2),
        f"pixels alone: {np.mean(nearest != labels[truth]):.0%} wrong": paint_states(
            nearest, palette, 2
        ),
        f"best: {np.mean(best != labels[truth]):.1%} wrong": paint_states(best, palette, 2),
    }


def draw_board(digits, clues):
    image, font = Image.new("RGB", (270, 270), "white"), ImageFont.load_default(20)
    canvas = ImageDraw.Draw(image)
    for line in range(1, 9):
        style = ("grey", 1) if line % 3 else ("black", 2)
        canvas.line((30 * line, 0, 30 * line, 270), *style)
        canvas.line((0, 30 * line, 270, 30 * line), *style)
    for row, column in np.argwhere(digits):
        colour = "black" if clues[row, column] else (34, 102, 204)
        canvas.text((30 * column + 15, 30 * row + 15), str(digits[row, column]), colour, font, "mm")
    return image


def draw_sudoku():
    clues = np.array([int(digit) for digit in CLUES]).reshape(9, 9)
    case = pgmc.read(SPECS / "sudoku.pgm").compile().given(cell=np.where(clues, clues, None))
    solved = np.asarray(case.best(method="approx").states["cell"])
    return {"the evidence": draw_board(clues, clues), "best": draw_board(solved, clues)}


if __name__ == "__main__":
    for example in (draw_crops, draw_denoise, draw_segmentation, draw_sudoku):
        figure = tile_images(example()).quantize(128, dither=Image.Dither.NONE)
        figure.save(
            Path(sys.argv[1]) / f"{example.__name__.removeprefix('draw_')}.png", optimize=True
        )
