import pytest

from tunewright.errors import DeviceError, RecipeError
from tunewright.hardware import (
    CARDS,
    ascend_chip,
    cuda_wheel_for,
    find_card,
    has_kernels_for,
    release,
)

WITHOUT_BF16 = {"v100-16g": 16, "v100-32g": 32, "t4": 16, "ascend-910a": 32, "ascend-310p": 48}
WITH_BF16 = {"rtx4090": 24, "a100-40g": 40, "a100-80g": 80, "h100": 80, "h200": 141}
WITH_BF16 |= {"ascend-910b3": 64, "ascend-910b4": 32}


@pytest.mark.parametrize(("name", "box_gib"), (WITHOUT_BF16 | WITH_BF16).items())
def test_a_card_offers_a_little_less_than_its_box_says(name, box_gib):
    card = find_card(name)
    assert 0.85 * box_gib < card.memory_bytes / 2**30 < box_gib
    assert card.bf16 == card.fused_attention == (name in WITH_BF16)
    assert card.trains == (name != "ascend-310p")


def test_every_card_is_found_by_its_own_name():
    assert [find_card(card.name) for card in CARDS] == list(CARDS)


@pytest.mark.parametrize(
    ("written", "name"), [("NVIDIA A100 80GB", "a100-80g"), ("910B3", "ascend-910b3"), ("GeForce RTX 4090", "rtx4090")]
)
def test_other_spellings(written, name):
    assert find_card(written).name == name


@pytest.mark.parametrize(
    ("written", "guess"),
    [("v100", "v100-16g or v100-32g"), ("a100-08g", "a100-"), ("ascend-910b", "ascend-910b2 or ascend-910b3")],
)
def test_an_unknown_or_ambiguous_name_gets_the_nearest(written, guess):
    with pytest.raises(RecipeError, match=f"Did you mean {guess}"):
        find_card(written)


@pytest.mark.parametrize(
    ("soc", "family", "bf16", "saturates", "trains"),
    [
        (100, "910", False, True, True),
        (104, "910", False, True, True),  # named Ascend910B
        (202, "310P", False, True, False),
        (223, "A2", True, False, True),
        (240, "310B", False, True, False),
        (256, "A3", True, False, True),
        (260, "950", True, False, True),
    ],
)
def test_chips_go_by_soc_number(soc, family, bf16, saturates, trains):
    chip = ascend_chip(soc)
    assert (chip.family, chip.bf16, chip.saturates, chip.trains) == (family, bf16, saturates, trains)


def test_the_unsupported_soc_marker_is_refused():
    with pytest.raises(DeviceError, match="SoC number -1"):
        ascend_chip(-1)


@pytest.mark.parametrize(
    ("driver", "capability", "cuda"),
    [
        ("580.65.06", 90, "13.0"),
        ("580.65.06", 70, "12.6"),
        ("535.104.05", 80, "12.6"),
        ("570.86", 120, "12.8"),
        ("470.82.01", 70, None),
        ("580.65.06", 37, None),
    ],
)
def test_the_wheel_fits_driver_and_card(driver, capability, cuda):
    wheel = cuda_wheel_for(driver, capability)
    assert (wheel and wheel.cuda) == cuda


@pytest.mark.parametrize(
    ("architectures", "capability", "runs"),
    [
        ("sm_75 sm_80 sm_90 compute_120", 70, False),
        ("sm_80 sm_86 sm_90", 89, True),
        ("sm_80 sm_90", 120, False),
        ("sm_80 compute_90", 120, True),
        ("sm_100a", 103, False),
        ("sm_90a", 90, True),
    ],
)
def test_kernels_follow_cudas_compatibility_rules(architectures, capability, runs):
    assert has_kernels_for(architectures.split(), capability) is runs


def test_versions_compare_as_numbers():
    assert release("2.10.0+cpu") > release("2.7.0a0+nv25.03") == (2, 7, 0)


def test_fp8_starts_with_hopper():
    assert {card.name for card in CARDS if card.fp8} == {"h20", "h100", "h800", "h200", "rtx5090"}
