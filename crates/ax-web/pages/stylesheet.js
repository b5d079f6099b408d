// A stand-in for the <style> element, which the Content-Security-Policy forbids. The bundled xterm.js uses it.

class StyleElement extends HTMLElement {
  #sheet = new CSSStyleSheet();

  set textContent(rules) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback() {
    this.hidden = true;
    document.adoptedStyleSheets = [...document.adoptedStyleSheets, this.#sheet];
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((sheet) => sheet !== this.#sheet);
  }
}
customElements.define('ax-style', StyleElement);

/** Returns an element whose `textContent` is a style sheet, which applies while the element is on the page. */
export const styleElement = () => new StyleElement();
