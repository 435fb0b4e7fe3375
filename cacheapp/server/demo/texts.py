"""Made-up prompts and replies, varied enough to be worth searching."""

# ruff: noqa: E501  A sample sentence is easier to read, and to search for, on one line.

import json
from collections.abc import Callable
from random import Random

UpstreamExchange = tuple[str, str]
"""A prompt and its reply."""


def _options(text: str) -> list[str]:
    return text.split("|")


_FIRMS = _options(
    "Alder Freight|Brightwater Foods|Cobalt Rail|Dunmore Energy|Eastgate Health|Fernhill Bank|Granite Telecom|Harbour Mills|Juniper Retail|Kestrel Air|Lumen Glass|Meridian Water"
)
_REGIONS = _options("Northern Europe|Japan|Brazil|the Gulf|Canada|South-East Asia|Iberia|Australia")
_DRIVERS = _options(
    "higher prices|new contracts|a weaker currency|lower freight costs|a mild winter|the loss of a large customer|strong online sales|delayed deliveries|a plant closure"
)
_RISKS = _options(
    "supplier concentration|rising interest rates|wage inflation|tighter emission rules|a pending tax dispute|customer churn|an ageing fleet|data protection fines|drought"
)
_TOPICS = _options(
    "sleep and memory|air pollution and asthma|remote work and output|minimum wages and hours|soil carbon under no-till|statins in older adults|class size and reading|microplastics in rivers|vitamin D and fractures|congestion charges|exercise and depression"
)
_DESIGNS = _options(
    "randomised trial|cohort study|meta-analysis|natural experiment|case-control study|cross-sectional survey"
)
_LIMITS = _options(
    "the follow-up was short|outcomes were self-reported|a third of the sample dropped out|it comes from a single site|the analysis was not pre-registered|confounding by income cannot be ruled out"
)
_PRODUCTS = _options("invoice|refund|password reset|delivery|subscription|data export|warranty claim|account merge")
_FLAWS = _options(
    "omits the unit|cites a source that is not in the passage|rounds too early|answers a different question|repeats the prompt|ignores the last constraint"
)
_COLUMNS = _options("price|age|score|latency|income|dose|rainfall|duration")
_GROUPS = _options("site|year|cohort|region|arm|model")


def earnings(random: Random) -> UpstreamExchange:
    firm, change, quarter = random.choice(_FIRMS), random.randint(1, 24), random.randint(1, 4)
    moved, revenue = random.choice(["rose", "fell", "grew", "slipped"]), random.randint(80, 9000) / 10
    opening = random.choice(
        [
            f"{firm}'s revenue {moved} {change}% to €{revenue}m in Q{quarter}",
            f"In Q{quarter}, sales at {firm} {moved} by {change}% to ${revenue}m",
        ]
    )
    outlook = random.choice(
        [
            "Management kept its guidance for the year.",
            "The board raised the dividend.",
            "The outlook was cut for the second time.",
            "No guidance was given.",
        ]
    )
    reply = f"{opening}, mainly because of {random.choice(_DRIVERS)} in {random.choice(_REGIONS)}. The operating margin was {random.randint(20, 240) / 10}%. {outlook}"
    return f"Summarise the Q{quarter} report of {firm} in three sentences.", reply


def risks(random: Random) -> UpstreamExchange:
    firm, chosen = random.choice(_FIRMS), random.sample(_RISKS, 3)
    rows = "\n".join(
        f"| {risk.capitalize()} | {random.choice(['Low', 'Medium', 'High'])} | {random.randint(2, 90)} |"
        for risk in chosen
    )
    reply = f"## Main risks for {firm}\n\nThe filing gives most space to **{chosen[0]}**, which it did not mention last year.\n\n| Risk | Likelihood | Exposure (€m) |\n|---|---|--:|\n{rows}\n\nSee pages {random.randint(11, 40)} to {random.randint(41, 60)} of the annual report."
    return f"List the main risks in the annual report of {firm}, as a table.", reply


def abstract(random: Random) -> UpstreamExchange:
    topic, size = random.choice(_TOPICS), random.randint(60, 48_000)
    found = random.choice(
        [
            "a small but consistent benefit",
            "no clear effect",
            "a strong association",
            "an effect only among the youngest participants",
            "mixed results",
        ]
    )
    reply = f"This {random.choice(_DESIGNS)} of {size:,} participants examines {topic} and reports {found}. The evidence should be read with care, since {random.choice(_LIMITS)}."
    return f"Summarise this abstract on {topic} for a policy reader.", reply


def extraction(random: Random) -> UpstreamExchange:
    topic, effect = random.choice(_TOPICS), round(random.uniform(-0.4, 0.9), 2)
    row = {
        "topic": topic,
        "design": random.choice(_DESIGNS),
        "n": random.randint(40, 20_000),
        "effect_size": effect,
        "ci": [round(effect - 0.12, 2), round(effect + 0.12, 2)],
        "include": random.random() < 0.6,
    }
    return f"Extract the study design and effect size from this paper on {topic}.", json.dumps(row)


def grading(random: Random) -> UpstreamExchange:
    score = random.choice([1, 2, 3, 4, 4, 5, 5])
    praise = random.choice(
        ["is correct and shows each step", "matches the reference exactly", "is complete and well argued"]
    )
    reason = f"The answer {praise}." if score == 5 else f"The answer {random.choice(_FLAWS)}."
    verdict = {"item": f"q{random.randint(1, 2400):04}", "score": score, "pass": score >= 4, "reason": reason}
    return f"Grade answer {verdict['item']} from 1 to 5 against the reference.", json.dumps(verdict)


def arithmetic(random: Random) -> UpstreamExchange:
    crates, each, broken = random.randint(6, 90), random.choice([12, 18, 24, 36]), random.randint(3, 60)
    things = random.choice(["bottles", "tiles", "lamps", "jars", "plates"])
    reply = f"There are {crates} × {each} = {crates * each:,} {things} in all. Taking away the {broken} that broke leaves **{crates * each - broken:,}**."
    return (f"A lorry carries {crates} crates of {each} {things}, and {broken} break. How many are left?", reply)


def code(random: Random) -> UpstreamExchange:
    column, group, statistic = (
        random.choice(_COLUMNS),
        random.choice(_GROUPS),
        random.choice(["mean", "median", "max"]),
    )
    language, snippet = random.choice(
        [
            ("R", f"aggregate({column} ~ {group}, data = df, FUN = {statistic})"),
            ("Python", f'df.groupby("{group}")["{column}"].{statistic}().reset_index()'),
        ]
    )
    reply = f"Group by `{group}` and take the {statistic} of `{column}`:\n\n```{language.lower()}\n{snippet}\n```\n\nRows with a missing `{column}` are left out."
    return f"In {language}, how do I get the {statistic} {column} for each {group}?", reply


def support(random: Random) -> UpstreamExchange:
    product, ticket = random.choice(_PRODUCTS), random.randint(10_000, 99_999)
    step = random.choice(
        [
            "I have passed it to our billing team",
            "It has now been approved",
            "I have sent you a new link",
            "We need one more document from you",
        ]
    )
    reply = f"Thank you for writing about your {product} (ticket #{ticket}). {step}, and you should hear from us within {random.randint(2, 5)} working days."
    return f"Draft a short, polite answer to ticket #{ticket} about a {product}.", reply


def translation(random: Random) -> UpstreamExchange:
    change, quarter = random.randint(2, 30), random.randint(1, 4)
    language, reply = random.choice(
        [
            ("Japanese", f"第{quarter}四半期の売上は前年同期比で{change}%増加しました。通期の見通しは据え置きます。"),
            ("Chinese", f"第{quarter}季度收入同比增长{change}%，全年预期保持不变。"),
            (
                "German",
                f"Der Umsatz stieg im {quarter}. Quartal um {change} %. Die Prognose für das Geschäftsjahr bleibt unverändert.",
            ),
            (
                "French",
                f"Le chiffre d'affaires a progressé de {change} % au trimestre {quarter}. Les prévisions annuelles restent inchangées.",
            ),
            (
                "Spanish",
                f"Los ingresos crecieron un {change} % en el trimestre {quarter}. La previsión anual no cambia.",
            ),
            ("Arabic", f"ارتفعت الإيرادات بنسبة {change}% في الربع {quarter}، ولم تتغير التوقعات السنوية."),
        ]
    )
    return f"Translate into {language}: Revenue rose {change}% in Q{quarter}. Guidance is unchanged.", reply


Writer = Callable[[Random], UpstreamExchange]

REPORTS: list[Writer] = [earnings, earnings, risks, abstract, extraction, translation, support, code]
EVALS: list[Writer] = [grading, grading, arithmetic, code]
PAPERS: list[Writer] = [abstract, extraction]
