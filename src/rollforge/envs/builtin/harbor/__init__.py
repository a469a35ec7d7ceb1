"""Terminal and software-engineering tasks in a sandbox. See docs/terminal-tasks.md."""
