// A call as a command for a POSIX shell. It reads a chosen file by its name, from the current folder.

// Linux allows 128 KiB in one argument, and a character has up to three bytes. The shell's own printf has no limit.
const LONGEST_ARGUMENT = 40_000;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function multipartOptions(fields) {
  // -F gives a meaning to @, < and ; in a value, and --form-string does not.
  return Object.entries(fields).filter(([, value]) => value !== undefined).map(([name, value]) =>
    value instanceof File
      ? `-F ${quoted(`${name}=@"./${value.name.replace(/["\\]/g, "\\$&")}"`)}`
      : `--form-string ${quoted(`${name}=${value}`)}`,
  );
}

/** What to pipe into curl, if anything, and its options. */
function jsonOptions(json) {
  const [type, files] = ["-H 'Content-Type: application/json'", []];
  // No JSON holds a bare NUL, so one can mark each file's place.
  const pieces = writeJson(json, (file) => files.push(file) && "\0").split("\0");
  if (!files.length && pieces[0].length <= LONGEST_ARGUMENT) return ["", [type, `-d ${quoted(pieces[0])}`]];
  const steps = pieces.flatMap((piece, index) => [
    `printf %s ${quoted(piece)}`,
    ...(files[index] ? [`base64 < ${quoted(`./${files[index].name}`)} | tr -d '\\r\\n'`] : []),
  ]);
  return [`{\n  ${steps.join("\n  ")}\n} | `, [type, "--data-binary @-"]];
}

function curlOf({ path, json, multipart, streams }, needsKey) {
  const [pipe, options] = multipart ? ["", multipartOptions(multipart)] : jsonOptions(json);
  const key = needsKey ? ['-H "Authorization: Bearer $INFERFLEET_API_KEY"'] : [];
  return pipe + [`curl ${streams ? "-N " : ""}${quoted(GATEWAY + path)}`, ...key, ...options].join(" \\\n  ");
}
