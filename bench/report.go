package main

import (
	"cmp"
	"flag"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

// A table is rows of cells, the first of them its heading.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, cells) }

func (t table) print(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, row := range t {
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	return w.Flush()
}

// none fills a cell that was not measured.
const none = "-"

func millis(d time.Duration) string { return fmt.Sprintf("%.2f ms", d.Seconds()*1e3) }

func perSecond(rate float64) string { return fmt.Sprintf("%.1f k/s", rate/1e3) }

func seconds(d time.Duration) string { return fmt.Sprintf("%.2f s", d.Seconds()) }

func mebibytes(n int64) string { return fmt.Sprintf("%.1f MiB", float64(n)/(1<<20)) }

func percent(fraction float64) string { return fmt.Sprintf("%.1f%%", fraction*100) }

func times(ratio float64) string { return fmt.Sprintf("%.2f", ratio) }

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "MISSED"
}

// A scorecard is a table of figures beside their targets.
type scorecard struct{ table }

func newScorecard() *scorecard { return &scorecard{table{{"figure", "measured", "target", ""}}} }

func (s *scorecard) check(figure, measured, target string, met bool) {
	s.add(figure, measured, target, verdict(met))
}

// note adds a figure that has no target.
func (s *scorecard) note(figure, measured string) { s.add(figure, measured, none, "") }

func (s *scorecard) within(figure string, d, limit time.Duration) {
	s.check(figure, seconds(d), "<= "+limit.String(), d <= limit)
}

func (s *scorecard) atMost(figure string, ratio, limit float64) {
	s.check(figure, times(ratio), fmt.Sprint("<= ", limit), ratio <= limit)
}

func (s *scorecard) atLeast(figure string, ratio, limit float64) {
	s.check(figure, times(ratio), fmt.Sprint(">= ", limit), ratio >= limit)
}

func (s *scorecard) zero(figure string, n uint64) { s.check(figure, fmt.Sprint(n), "0", n == 0) }

// printAfter prints a table of details, and the scorecard under it.
func (s *scorecard) printAfter(out io.Writer, details table) error {
	if err := details.print(out); err != nil {
		return err
	}
	fmt.Fprintln(out)
	return s.print(out)
}

// medianOf returns the median of one field of some items, or the lower of the middle two.
func medianOf[T any, V cmp.Ordered](items []T, field func(T) V) V {
	values := make([]V, len(items))
	for i, item := range items {
		values[i] = field(item)
	}
	slices.Sort(values)
	return values[(len(values)-1)/2]
}

// median is zero for no samples.
func median(samples []sample) sample {
	if len(samples) == 0 {
		return sample{}
	}
	return sample{
		rate:        medianOf(samples, func(s sample) float64 { return s.rate }),
		p50:         medianOf(samples, func(s sample) time.Duration { return s.p50 }),
		p99:         medianOf(samples, func(s sample) time.Duration { return s.p99 }),
		cpu:         medianOf(samples, func(s sample) time.Duration { return s.cpu }),
		allocations: medianOf(samples, func(s sample) float64 { return s.allocations }),
	}
}

// sizes is a flag's list of positive numbers, separated by commas.
type sizes []int

func (s *sizes) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(*s), "[]"), " ", ",")
}

func (s *sizes) Set(text string) error {
	*s = nil
	for field := range strings.SplitSeq(text, ",") {
		var n positive
		if err := n.Set(field); err != nil {
			return err
		}
		*s = append(*s, int(n))
	}
	slices.Sort(*s)
	*s = slices.Compact(*s)
	return nil
}

// positive is a flag's number above zero.
type positive int

func (p *positive) String() string { return strconv.Itoa(int(*p)) }

func (p *positive) Set(text string) error {
	n, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || n <= 0 {
		return fmt.Errorf("%q is not a number above zero", text)
	}
	*p = positive(n)
	return nil
}

func positiveFlag(flags *flag.FlagSet, name string, value int, usage string) *int {
	flags.Var((*positive)(&value), name, usage)
	return &value
}
