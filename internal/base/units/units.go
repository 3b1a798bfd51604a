// Package units writes times, sizes and counts for people.
package units

import (
	"fmt"
	"strconv"
	"time"
)

// Duration gives about three digits.
func Duration(d time.Duration) string {
	switch {
	case d < 999500*time.Nanosecond:
		return fmt.Sprintf("%.0f µs", d.Seconds()*1e6)
	case d < 999500*time.Microsecond:
		return fmt.Sprintf("%.3g ms", d.Seconds()*1e3)
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}

// Period gives a longer time in whole minutes or seconds.
func Period(d time.Duration) string {
	switch seconds := int64(d.Round(time.Second) / time.Second); {
	case seconds < 1:
		return Duration(d)
	case seconds%60 == 0:
		return Count(seconds/60, "minute")
	default:
		return Count(seconds, "second")
	}
}

// Bytes gives a size in binary units.
func Bytes(n int64) string {
	switch {
	case n < 1<<10:
		return fmt.Sprint(n, " B")
	case n < 1<<20:
		return fmt.Sprintf("%.1f KiB", float64(n)/(1<<10))
	}
	return fmt.Sprintf("%.1f MiB", float64(n)/(1<<20))
}

// Number gives one that is not negative, with commas between the thousands.
func Number(n int64) string {
	if n < 1000 {
		return strconv.FormatInt(n, 10)
	}
	return fmt.Sprintf("%s,%03d", Number(n/1000), n%1000)
}

// Count gives a number and a noun whose plural ends in s.
func Count(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return Number(n) + " " + noun
}
