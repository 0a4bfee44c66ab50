# `make site` builds this. pages.py adds the pages and the menu; static/ holds the style and the scripts.
site_name: A TensorRT course
site_description: Jupyter notebooks that take a PyTorch model to a fast TensorRT engine, and check its answers
docs_dir: static
site_dir: ../site
use_directory_urls: false  # so that the pages open from a disk too
hooks: [pages.py]
extra_css: [course.css]
extra_javascript: [course.js]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme's own come from another host
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: teal
      toggle: {icon: material/weather-night, name: Switch to the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: teal
      toggle: {icon: material/weather-sunny, name: Switch to the light theme}

markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - mdx_truly_sane_lists  # nests a list by two spaces, as GitHub does
  - pymdownx.highlight:
      pygments_lang_class: true  # course.css wraps shell commands
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's ids

plugins:
  - search:
      separator: '[\s\-.,:;=()\[\]"`''/]+'  # not "_", so that a Python name is one word
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            allow_inspection: false  # read the source, and import nothing
            extensions: [docstrings.py]
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list  # a table is too wide for a phone
            filters: public
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            preload_modules: [trtkit]  # where many of the public names are defined
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
