"""A SciPass site to test with."""

from pathlib import Path

XML = Path(__file__).with_name("SciPass.xml").read_text(encoding="utf-8")
FIREWALL = '<port of_port_id="4" type="fw_lan"/>\n      <port of_port_id="5" type="fw_wan"/>'


def edited(*changes):
    """Return the XML, changed by pairs of an old text and a new one."""
    xml = XML
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in xml
        xml = xml.replace(old, new)
    return xml


def write_xml(folder, xml=XML):
    path = folder / "SciPass.xml"
    path.write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    return path
