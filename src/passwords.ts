// The library and the command both hide passwords with this, so it is in the package as a file of its own too.

// In a Redis URL, all before the host may be a password. In another, a colon marks one, unless a port follows it.
const MAY_HAVE_PASSWORD = /((?:rediss?|valkeys?|unix|socket):\/\/|:\/\/(?=[^\s/:@]*:(?!\d+\/)))(\S*)/gi;

/** Replaces the credentials of each URL in the text by `***`. */
export function withoutPasswords(text: string): string {
  return text.replace(MAY_HAVE_PASSWORD, (url, start: string, rest: string) => {
    // A long message ends in `…`, where it may have been cut inside a password.
    const end = Math.max(rest.lastIndexOf('@'), rest.lastIndexOf('…'));
    return end < 0 ? url : `${start}***${rest.slice(end)}`;
  });
}
