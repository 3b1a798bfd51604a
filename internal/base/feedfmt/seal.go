package feedfmt

// Sealed is embedded in feed.Watcher, so that only this module implements that, and it can gain methods.
type Sealed interface{ sealed() }

// Seal makes the type that embeds it [Sealed].
type Seal struct{}

func (Seal) sealed() {}
