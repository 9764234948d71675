from round_trips import check
from support import extra


def test_random_layouts_come_back_exactly():
    for seed in range(40):
        check(seed)


def test_gdal_agrees_on_position_and_no_data():
    extra("rasterio")
    for seed in range(100, 125):
        check(seed, gdal=True)
