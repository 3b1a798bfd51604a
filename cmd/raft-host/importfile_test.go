package main

import (
	"fmt"
	"math"
	"strings"
	"testing"
)

func TestImportFilesAreLinesOrOneArray(t *testing.T) {
	const a, b = `{"key":"a","value":"]"}`, "{\n \"key\": \"b\",\n \"value\": \"\"\n}"
	for text, want := range map[string]string{
		"":                             "",
		"\n" + a + "\n":                "line 2: a;",
		"[]":                           "",
		"[" + a + "," + b + "]":        "item 1: a;item 2: b;",
		"\uFEFF\r\n [\r\n" + b + "\n]": "item 1: b;",
		"[" + a + ",":                  "item 1: a;item 2: the file ends before",
		"[" + a:                        "item 1: a;item 2: the file ends before",
		"[" + a + "]" + a:              "item 1: a;item 2: something follows the array",
		`["a","b"]`:                    "item 1: want one",
		b:                              "line 1: the object does not end on its line",
		"[" + a + `,"` + strings.Repeat("x", 2000): "item 1: a;item 2: the item is over the limit",
	} {
		unit, texts := splitRecords(strings.NewReader(text), 1000)
		got, number := "", 0
		for text, err := range texts {
			if number++; err == nil && strings.TrimSpace(string(text)) == "" {
				continue
			}
			entry, parseErr := parseRecord(text)
			if got += fmt.Sprintf("%s %d: ", unit, number); err == nil && parseErr == nil {
				got += string(entry.Key) + ";"
				continue
			} else if err == nil {
				err = parseErr
			}
			got += err.Error()
			break
		}
		if complete := want == "" || strings.HasSuffix(want, ";"); complete && got != want || !strings.HasPrefix(got, want) {
			t.Errorf("%.80q: got %q, want %q", text, got, want)
		}
	}
}

func TestAnExpiryInAnotherUnitIsRefused(t *testing.T) {
	const seconds = 1_798_761_600
	for expires, want := range map[int64]string{
		0: "<nil>", seconds * 1e3: "<nil>", 1e12: "<nil>", 253_402_300_799_000: "<nil>", math.MaxInt64: "<nil>",
		3600: "a time to live", seconds: "be seconds", seconds * 1e6: "microseconds", seconds * 1e9: "nanoseconds",
	} {
		if got := fmt.Sprint(checkExpiryUnit(expires)); !strings.Contains(got, want) {
			t.Errorf("%d: got %s, want %s", expires, got, want)
		}
	}
}
