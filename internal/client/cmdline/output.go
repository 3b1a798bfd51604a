package cmdline

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// JSONFlag adds --json to a command.
func JSONFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print JSON")
}

// JSONLines returns an encoder that writes one value a line.
func JSONLines(w io.Writer) *json.Encoder {
	enc := json.NewEncoder(w)
	enc.SetEscapeHTML(false)
	return enc
}

// PrintJSON prints a report as indented JSON.
func PrintJSON[T any](cmd *cobra.Command, report T) error {
	enc := JSONLines(cmd.OutOrStdout())
	enc.SetIndent("", "  ")
	return enc.Encode(report)
}

// PrintTable aligns rows under a header whose columns are separated by spaces.
// It leaves out the last column when that is empty throughout.
func PrintTable(w io.Writer, header string, rows [][]string) error {
	names := strings.Fields(header)
	used := false
	for _, row := range rows {
		used = used || row[len(names)-1] != ""
	}
	if !used {
		names = names[:len(names)-1]
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.Join(names, "\t"))
	for _, row := range rows {
		for i := range names {
			if row[i] == "" {
				row[i] = "-"
			}
			row[i] = Printable(row[i])
		}
		fmt.Fprintln(table, strings.Join(row[:len(names)], "\t"))
	}
	return table.Flush()
}

// Printable quotes text that would break a line of output or control a terminal.
// Text that starts with a quote is quoted too, so that the two can be told apart.
func Printable(text string) string {
	if !utf8.ValidString(text) || strings.HasPrefix(text, `"`) || strings.ContainsFunc(text, unicode.IsControl) {
		return strconv.Quote(text)
	}
	return text
}

// IsTerminal reports whether w is a terminal.
func IsTerminal(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// NewCounter shows a running count on standard error, if that is a terminal.
func NewCounter(cmd *cobra.Command, doing string) *progressbar.ProgressBar {
	return progressbar.NewOptions(-1,
		progressbar.OptionSetWriter(cmd.ErrOrStderr()),
		progressbar.OptionSetVisibility(IsTerminal(cmd.ErrOrStderr())),
		progressbar.OptionSetDescription(doing),
		progressbar.OptionShowCount(),
		progressbar.OptionShowIts(),
		progressbar.OptionSetItsString("keys"),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionClearOnFinish())
}

// Count writes a number of things, such as "1 shard" or "2 shards".
func Count(n int, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return strconv.Itoa(n) + " " + thing + "s"
}

// ByteSize writes a size in the largest unit that fits.
func ByteSize(n uint64) string {
	if n < 1<<10 {
		return fmt.Sprintf("%d B", n)
	}
	size, unit := float64(n)/(1<<10), 0
	for ; size >= 1<<10; unit++ {
		size /= 1 << 10
	}
	return fmt.Sprintf("%.1f %ciB", size, "KMGTPE"[unit])
}
