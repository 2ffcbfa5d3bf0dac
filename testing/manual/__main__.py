from manual.pages import PAGES, REPOSITORY, regenerated

for page in PAGES:
    old = page.read_text()
    if (new := regenerated(old)) != old:
        page.write_text(new)
        print(f"Updated {page.relative_to(REPOSITORY)}")
