"""Puts the pages together, once for each language."""

from importlib.resources import files

import gradio as gr
from fastapi import FastAPI, Request
from fastapi.responses import RedirectResponse

from tunewright.doctor import Language
from tunewright.ui.gate import Gate
from tunewright.ui.pages.chat import chat_page
from tunewright.ui.pages.doctor import doctor_page
from tunewright.ui.pages.parts import Shared, Site
from tunewright.ui.pages.runs import runs_page
from tunewright.ui.pages.setup import SetupPage
from tunewright.ui.pages.shipping import evaluate_page, export_page
from tunewright.ui.pages.training import TrainingPage
from tunewright.ui.runs import Workspace
from tunewright.ui.words import Words

LANGUAGES: tuple[Language, ...] = ("en", "zh")
LARGEST_UPLOAD = "2gb"


def create_app(workspace: Workspace, password: str | None) -> FastAPI:
    app, shared = FastAPI(openapi_url=None), Shared(workspace)
    app.add_middleware(Gate, password=password)

    @app.get("/")
    def home(request: Request) -> RedirectResponse:
        return RedirectResponse("zh/" if request.headers.get("accept-language", "").startswith("zh") else "en/")

    style = files(__package__).joinpath("style.css").read_text("utf-8")
    for lang in LANGUAGES:
        gr.mount_gradio_app(
            app,
            _pages(shared, Words(lang)),
            f"/{lang}",
            theme=_theme(),
            # Not as `css`, whose selectors Gradio rewrites, splitting them at every comma.
            head=f'<link rel="icon" href="data:,"><style>{style}</style>',
            footer_links=[],
            run_history=False,
            max_file_size=LARGEST_UPLOAD,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
        )
    return app


def _pages(shared: Shared, t: Words) -> gr.Blocks:
    with gr.Blocks(title="Tunewright", analytics_enabled=False, fill_width=True) as blocks:
        gr.HTML(t.show.header(), elem_id="header", apply_default_css=False)
        with gr.Tabs(elem_id="pages") as tabs:
            site = Site(shared, t, blocks, tabs)
            setup = SetupPage(site)
            training = TrainingPage(site)
            for page in runs_page, chat_page, evaluate_page, export_page, doctor_page:
                page(site)
        setup.hand_over_to(training)
    return blocks


def _theme() -> gr.Theme:
    """With the system's fonts, since the host may be offline."""
    text = ["system-ui", "Segoe UI", "PingFang SC", "Microsoft YaHei", "Noto Sans CJK SC", "sans-serif"]
    code = ["ui-monospace", "Menlo", "Consolas", "DejaVu Sans Mono", "monospace"]
    return gr.themes.Base(primary_hue="teal", secondary_hue="teal", neutral_hue="slate", font=text, font_mono=code).set(
        body_background_fill="*neutral_50",
        color_accent="*primary_600",
        button_large_text_weight="500",
        body_text_color_subdued="*neutral_500",
        block_border_width="0px",
        block_background_fill="transparent",
        block_background_fill_dark="transparent",
        block_padding="0px",
        block_title_text_color="*body_text_color",
        block_title_text_weight="600",
        input_background_fill="white",
        input_border_width="1px",
        input_border_color="*neutral_300",
        input_border_color_focus="*primary_600",
        input_placeholder_color_dark="*neutral_400",
        input_padding="8px 10px",
        button_border_width="1px",
        button_large_text_size="*text_md",
        button_large_padding="8px 16px",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        button_primary_border_color="*primary_700",
        button_secondary_background_fill="white",
        button_secondary_background_fill_hover="*neutral_100",
        button_secondary_border_color="*neutral_300",
    )
