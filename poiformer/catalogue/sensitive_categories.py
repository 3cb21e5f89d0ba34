"""The built-in lists of --redact. A category matches one by its words, its ancestors or its NAICS code."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path

# Words as they occur in the category names of Foursquare, Overture, SafeGraph and OpenStreetMap.
# A star matches any ending.
GROUPS = {
    "health": "health, healthcare, hospital, clinic*, medical, medicine, doctor, physician, dentist*, dental, "
    "pharmac*, drugstore, drug store, chemist, urgent care, emergency room, surg*, therap*, physiotherap*, "
    "psych*, counsel*, rehab*, addiction, substance abuse, abortion, family planning, fertility, maternity, "
    "obstetric*, gynecolog*, oncolog*, cardiolog*, dermatolog*, pediatric*, dialysis, hospice, nursing, "
    "assisted living, outpatient, chiropract*, optometr*, acupunctur*, blood, dispensary, podiatr*, diagnostic, "
    "ambulance, residential care, continuing care, disabilit*, disabled, optician, optical goods, eye care, "
    "eyecare, hearing aid, weight loss, weight reducing, memory care, senior living, retirement home, care home, "
    "eyewear, veterinar*, general practice, glasses, milk bank, senior apartment, senior housing",
    "religion": "religio*, worship, church, chapel, cathedral, mosque, synagogue, temple, shrine, monaster*, "
    "convent, gurdwara, kingdom hall, prayer, spiritual, parish, abbey",
    "shelters": "shelter, homeless, refuge*, social facility, domestic violence, domestic abuse, crisis, "
    "soup kitchen, food bank, halfway house, community food, community housing, relief service, "
    "individual and family service, group home, safe house, safehouse, food sharing, food pantry, "
    "community kitchen, food distribution, baby bank, clothing bank, social service",
    "corrections": "prison, jail, correctional, detention, penitentiary, probation, parole",
    "schools": "school, preschool, kindergarten, daycare, day care, childcare, child care",
    "military": "military, armed forces, army, navy, naval, air force, barracks, national security",
    "unions": "labor union, labour union, trade union, office union, union office, union hall",
    "lgbtq": "lgbt*, gay, lesbian, queer, transgender, leather bar",
}

# Overture and Foursquare put schools and universities under these, and Overture gives them to many schools as their
# only category. They belong to the list `schools`, unless another category of the POI has one of HIGHER_EDUCATION.
EDUCATION = "education, educational service, educational facility, educational institution, place of learning, academy"
HIGHER_EDUCATION = "college, university, universities, campus, student union, library, research"

# Such a POI occupies its whole building, also where the map has only a point for it.
WHOLE_BUILDING = "hospital, prison, jail, barracks"

# The code prefixes of each list in the North American Industry Classification System of 2017 and 2022, by the
# U.S. Census Bureau. It has no code for the list `lgbtq`.
_NAICS_PREFIXES = {
    "health": "621 622 623 62412 62419 6243 44611 45611 44613 45613 446199 456199 812191",
    "religion": "8131",
    "shelters": "6241 6242",
    "corrections": "92214 92215",
    "schools": "6111 6244",
    "military": "92811",
    "unions": "81393",
}
_NAICS_SUBSECTOR = (
    "11[1-5]|21[1-3]|221|23[6-8]|31[1-6]|32[1-7]|33[1-79]|42[3-5]|44[1-9]|45[1-9]|48[1-8]|49[1-3]|51[1-35-9]|"
    "52[1-5]|53[1-3]|541|551|56[12]|611|62[1-4]|71[1-3]|72[12]|81[1-4]|92[1-8]"
)
_NAICS_CODE = re.compile(rf"(?:naics (?:code )?)?((?:{_NAICS_SUBSECTOR})\d{{1,3}})(?: 0)?")


def normalize_category(category: str) -> str:
    """Return `category` in lower case, with each run of punctuation and whitespace replaced by one space."""
    return re.sub(r"[\W_]+", " ", category.lower()).strip()


def build_pattern(phrases: Iterable[str]) -> str:
    """Return a regular expression that finds any of `phrases`, or its plural, in a normalized name."""
    alternatives = (re.sub(r"[^\w*]+|_", " ", phrase.lower()).strip().replace("*", r"\w*") for phrase in phrases)
    return rf"\b(?:{'|'.join(alternatives)})(?:s|es)?\b"


@lru_cache(4096)
def find_groups(category: str) -> frozenset[str]:
    """Return the names of the built-in lists that contain `category`."""
    text = " / ".join(list_lineage(category))
    return frozenset(group for group in GROUPS if _compile_group(group).search(text))


@cache
def _compile_group(group: str) -> re.Pattern[str]:
    return re.compile(build_pattern(GROUPS[group].split(",")))


def is_in_tree(name: str) -> bool:
    """Return whether the normalized `name` is a category of sensitive_branches.toml."""
    return name in _load_parents()


def parse_naics_code(name: str) -> str | None:
    """Return the digits of the code if the normalized `name` is a NAICS code, else None."""
    return match[1] if (match := _NAICS_CODE.fullmatch(name)) else None


def list_lineage(category: str) -> list[str]:
    """Return the normalized `category`, followed by its sensitive ancestors."""
    names = [normalize_category(category)]
    if code := parse_naics_code(names[0]):
        for group, prefixes in _NAICS_PREFIXES.items():
            # A code that is shorter than a prefix also matches, since it includes sensitive POIs among others.
            if any(code.startswith(prefix) or prefix.startswith(code) for prefix in prefixes.split()):
                names.append(GROUPS[group].partition(",")[0].rstrip("*"))
    for name in names:  # breadth-first: the loop also visits the names that it appends
        names += [parent for parent in _load_parents().get(name, ()) if parent not in names]
    return names


def is_unknown_code(category: str) -> bool:
    """Return whether `category` is a number or an id that is not a NAICS code.

    Examples are `17`, `Q86.10`, `sic 8011` and `4bf58dd8d48988d196941735`.
    """
    name = normalize_category(category)
    if parse_naics_code(name):
        return False
    # The value of an OpenStreetMap tag is free text, even if it has digits.
    if re.match(r"(amenity|shop|leisure|tourism|office|healthcare|craft|historic|military)=", category):
        return False
    words = [word for word in name.split() if word.isalpha() and len(word) > 2]
    return len(words) < 2 and bool(re.search(r"\d\d|\b\d\b", name))


@cache
def _load_parents() -> dict[str, list[str]]:
    """Return the parents of each category of sensitive_branches.toml, all as normalized names."""
    parents: dict[str, list[str]] = {}
    for tree in tomllib.loads(Path(__file__).with_name("sensitive_branches.toml").read_text("utf-8")).values():
        for parent, children in tree.items():
            parents.setdefault(normalize_category(parent), [])
            for child in children.split():
                parents.setdefault(normalize_category(child), []).append(normalize_category(parent))
    return parents
