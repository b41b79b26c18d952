# The tools of package.json check the console and the spec's types, and drive Chromium.

ensure_node_packages
(ensure_browser) || leave_out console::browser:: "they need Chromium"
