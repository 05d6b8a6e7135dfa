from tunewright.recipe.sections.preference import *  # noqa: F403
