"""The pictures that the demo's model is trained on: a house, a tree or a tower on a hill, in summer or in winter."""

from random import Random

import numpy as np
import torch
from demo_inputs import SIDE
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
_CANVAS = 128
_SKIES = {  # at the top, at the horizon, the sun or moon, and how bright the land is
    "noon": ((60, 140, 235), (190, 225, 250), (255, 235, 90), 1.0),
    "sunset": ((95, 60, 150), (255, 160, 70), (255, 225, 150), 0.8),
    "night": ((10, 14, 50), (45, 65, 130), (235, 235, 215), 0.55),
}
_SNOW, _OVERCAST, _WINDOW = (245, 248, 255), (175, 185, 205), (255, 220, 90)


def draw(subject: str, time: str, is_winter: bool, chance: Random) -> torch.Tensor:
    top, horizon, sun, light = _SKIES[time]
    sky = np.linspace(top, horizon, _CANVAS)
    if is_winter:
        sky = 0.6 * sky + 0.4 * light**2 * np.array(_OVERCAST)
    picture = Image.fromarray(sky[:, None].repeat(_CANVAS, 1).astype(np.uint8))
    pen = ImageDraw.Draw(picture)

    def lit(summer: Colour, winter: Colour | None = None) -> tuple[int, ...]:
        return tuple(round(light * part) for part in (winter if is_winter and winter else summer))

    x, ground = chance.uniform(40, 88), chance.uniform(98, 110)
    left, height = chance.choice((6, 100)), chance.uniform(6, 26)
    pen.ellipse((left, height, left + 22, height + 22), sun)
    hill = chance.uniform(-60, 60)
    pen.ellipse((hill - 30, 78, hill + 158, 200), lit((60, 130, 85), (195, 210, 235)))
    pen.rectangle((0, ground - 4, _CANVAS, _CANVAS), lit((100, 185, 70), _SNOW))

    def box(half: int, low: int, high: int, colour: tuple[int, ...], shift: int = 0) -> None:
        pen.rectangle((x + shift - half, ground - high, x + shift + half, ground - low), colour)

    def peak(half: int, low: int, high: int, colour: tuple[int, ...]) -> None:
        pen.polygon([(x - half, ground - low), (x + half, ground - low), (x, ground - high)], colour)

    if subject == "house":
        box(24, 0, 32, lit((235, 195, 140)))
        peak(32, 32, 60, lit((195, 50, 45), _SNOW))
        box(5, 0, 22, lit((95, 55, 30)), -10)
        box(6, 12, 24, _WINDOW, 11)
    elif subject == "tree":
        box(5, 0, 18, lit((105, 65, 35)))
        peak(30, 16, 56, lit((20, 95, 50)))
        peak(22, 40, 78, lit((25, 115, 55), _SNOW))
    else:
        for number in range(4):
            box(12, 14 * number, 14 * number + 14, lit((240, 235, 225) if number % 2 else (205, 45, 45)))
        box(8, 56, 68, _WINDOW)
        peak(14, 68, 82, lit((55, 55, 70), _SNOW))
    return torch.tensor(np.array(picture.resize((SIDE, SIDE), Image.Resampling.BOX))) / 255
