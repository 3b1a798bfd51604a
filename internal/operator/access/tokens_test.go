package access

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestNamesAndPrefixes(t *testing.T) {
	const shop = "shop-0123456789abcdef"
	p := load(t, Config{TokensFile: writeFile(t, "monitor "+readToken+"\r\n"+
		"write "+shop+" prefix=a/b name=shop prefix=%00%FF%20+#%25 prefix=a/ prefix=é= # prefix=z\r\nadmin "+adminToken+" name=a@b.test")})
	c := p.Caller(shop, "")
	if want := []string{"\x00\xff +#%", "a/", "é="}; c.Name() != "shop" || !slices.Equal(c.Prefixes(), want) {
		t.Errorf("%s has the prefixes %q, want %q", c.Name(), c.Prefixes(), want)
	}
	for key, want := range map[string]bool{"a/": true, "a/c": true, "\x00\xff +#%k": true, "": false, "a": false, "A/": false, "z": false} {
		if c.Allows(Write, []byte(key)) != want || c.Allows(Admin, []byte(key)) {
			t.Errorf("%q: want %v for writing, and never the admin role", key, want)
		}
	}
	if c.Role() != Monitor || c.Check(Read) == nil {
		t.Error("code that knows nothing of prefixes would let the token read")
	}
	if m := p.Caller(readToken, ""); m.Name() != "line:1" || m.Role() != Monitor || m.Allows(Read, []byte("a/")) {
		t.Errorf("the monitor is %s, with the role %s", m.Name(), m.Role())
	}
}

func TestBadNamesAndPrefixesAreRefusedWithoutQuotingThem(t *testing.T) {
	const read = "read " + readToken
	for text, want := range map[string]string{
		read + " " + readToken:                            "word 3: a line must be",
		read + " prefixes=" + readToken:                   "word 3: a line must be",
		read + " prefix=":                                 "cannot be empty",
		read + " prefix=100%":                             "such as %25",
		read + ` prefix="a/"`:                             "such as %25",
		read + " name=a name=b":                           "word 4: a token has one name",
		read + " name=a:b":                                "a name must be",
		read + " name=":                                   "a name must be",
		"read prefix=tenants/0123456789 name=a":           "line 1: the token is missing",
		"monitor name=prometheus-server":                  "line 1: the token is missing",
		"write name=shop-0123456789\n" + read + " name=a": "line 1: the token is missing",
		"admin " + readToken + " prefix=a":                "only the roles read and write",
		"monitor " + readToken + " prefix=a":              "only the roles read and write",
		read + " prefix=a\n" + read:                       "line 2: this token already has another name or other prefixes",
		read + strings.Repeat(" prefix=a", maxPrefixes+1): "may have 64 prefixes",
	} {
		if _, _, err := parseTokens(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), readToken) {
			t.Errorf("%.99q: got %v, want %q", text, err, want)
		}
	}
}

func TestAFileOfTheFirstReleaseKeepsItsMeaning(t *testing.T) {
	var log strings.Builder
	file := writeFile(t, "READ a#b=c%0123456789abcdef #name=a\nwrite name=0123456789abcdef\nadmin prefix=0123456789abcdef\nwrite name=0123456789abcdef\n")
	p, err := Load(Config{TokensFile: file}, slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil {
		t.Fatal(err)
	}
	for token, want := range map[string]Role{"a#b=c%0123456789abcdef": Read, "name=0123456789abcdef": Write, "prefix=0123456789abcdef": Admin} {
		if got := p.Caller(token, "").Role(); got != want {
			t.Errorf("%s has the role %s for every key, want %s", token, got, want)
		}
	}
	if text := log.String(); !strings.Contains(text, "line=2") || strings.Contains(text, "0123456789abcdef") {
		t.Errorf("want a warning that does not quote the token, got %q", text)
	}
}

func TestRefusalsAreLoggedAtABoundedRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		p, err := Load(Config{TokensFile: writeFile(t, "read "+readToken+" name=shop")}, slog.New(slog.NewTextHandler(&log, nil)))
		if err != nil {
			t.Fatal(err)
		}
		const flood = 10_000
		reason, stranger := errors.New("no"), p.Caller("guess", "")
		for range flood {
			stranger.LogRefusal(strings.Repeat("x", 16<<10), reason)
		}
		if lines := strings.Count(log.String(), "\n"); lines != refusalBurst || log.Len() > 2*maxLoggedBytes*lines {
			t.Errorf("a flood wrote %d lines, of %d bytes", lines, log.Len())
		}
		log.Reset()
		p.Caller(readToken, "").LogRefusal("put", reason)
		time.Sleep(time.Second)
		stranger.LogRefusal("get", reason)
		if text := log.String(); !strings.Contains(text, "token=shop") || !strings.Contains(text, fmt.Sprint("skipped=", flood-refusalBurst)) {
			t.Errorf("after the flood, the log has:\n%s", text)
		}
		if unknown, known := p.Refusals(); unknown != flood+1 || known != 1 {
			t.Errorf("counted %d and %d refusals", unknown, known)
		}
	})
}
