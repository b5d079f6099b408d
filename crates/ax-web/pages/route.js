// Routing. Every view has a link of the form `#/PATH?QUERY`.

export function current() {
  const [path, query] = location.hash.replace(/^#\/?/, '').split('?');
  const decoded = (part) => {
    try {
      return decodeURIComponent(part);
    } catch {
      return part;
    }
  };
  return { path: path.split('/').filter(Boolean).map(decoded), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(path, query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${path.map(encodeURIComponent).join('/')}${text && '?'}${text}`;
}

export const runLink = ({ atespace, kind, name }, query) => link(['run', atespace, kind, name], query);
export const batchLink = ({ atespace, name }, query) => link(['batch', atespace, name], query);

/** Returns the link to this view, with part of its query changed. */
export function here(changes) {
  const { path, query } = current();
  return link(path, { ...query, ...changes });
}

/** Changes this view's query, without a new entry in the browser's history. */
export const adjust = (changes) => location.replace(here(changes));

/** Opens this view afresh, with part of its query changed. */
export function reopen(changes) {
  history.replaceState(null, '', here(changes));
  dispatchEvent(new Event('reopen'));
}
